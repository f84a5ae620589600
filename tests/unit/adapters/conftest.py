"""The vLLM adapter on a fake engine and shim, with the KV handler's own source on the host."""

import gc
import sys

import concordia_vllm
import pytest

from tests.fakes.step_retry import Gpu
from tests.fakes.vllm.core import (
    install_modules,
)
from tests.fakes.vllm.server import Server


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def is_async(request):
    return request.param


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    gpu.install(monkeypatch)
    gpu.install_clock(monkeypatch)
    gc.freeze()  # as vLLM does, so that the adapter's collections skip PyTorch's objects
    yield gpu
    gc.unfreeze()
    if plugin := sys.modules.pop("concordia_vllm.plugin", None):
        plugin._disable("the test has ended")  # else its finalizer would run in a later test


@pytest.fixture
def start_server(gpu, monkeypatch):
    def start_server(changes=None, version="0.26.0"):
        install_modules(monkeypatch, version)
        concordia_vllm.register_plugin()
        return Server(gpu, changes)

    return start_server


@pytest.fixture(scope="module")
def expected():
    """The outputs without the plug-in."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        install_modules(monkeypatch, "0.26.0")
        return Server(Gpu()).finish_requests()
