"""Marks every test here `gpu`. `--basetemp DIRECTORY` keeps each process's log and events there."""

import os
import signal
from importlib.util import find_spec

import pytest

from tools.harness import ROOT, Harness, create_python_command

ISOLATED_VARIABLE = "GPU_TEST_IS_ISOLATED"


def pytest_addoption(parser):
    group = parser.getgroup("test_vllm_connector.py")
    group.addoption("--vllm-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    group.addoption("--vllm-prompt-tokens", type=int, default=4000)
    group.addoption("--vllm-arguments", default="", help="more arguments for `vllm serve`")


class SkippingModule(pytest.Module):
    """A test module that is skipped if it imports a third-party library that is not installed."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            is_missing = isinstance(cause, ModuleNotFoundError) and cause.name
            if is_missing and not (ROOT / cause.name.partition(".")[0]).exists():
                pytest.skip(f"{self.name} needs {cause.name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return SkippingModule.from_parent(parent, path=module_path)


def pytest_itemcollected(item):
    item.add_marker("gpu")
    for marker in item.iter_markers("requires"):
        for name in marker.args:
            item.add_marker(pytest.mark.skipif(not find_spec(name), reason=f"it needs {name}"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("isolated") or ISOLATED_VARIABLE in os.environ:
        return None
    options = "-q", "-s", "--tb=short", "-mgpu", "--confcutdir=tests/gpu", "-pno:cacheprovider"
    command = create_python_command("pytest", *options, pyfuncitem.nodeid)
    environment = {ISOLATED_VARIABLE: "1", "PYTEST_ADDOPTS": ""}
    harness = pyfuncitem.funcargs["harness"]
    harness.start("test", command, environment=environment, log_stdout=True).finish()
    return True


@pytest.fixture(autouse=True)
def harness(tmp_path):
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    with Harness(tmp_path) as harness:
        yield harness
    signal.signal(signal.SIGTERM, handler)
