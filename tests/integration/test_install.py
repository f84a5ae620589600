"""Installs the last commit in each way that users do, and runs it outside the checkout.

Concordia then takes a program through faults on the fake driver. That program runs in an empty
environment of the other Python. Select these tests with `-m slow`: they need a package index.
"""

import json
import os
import shutil
import subprocess
import tomllib
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.fakes import fake_driver
from tools.harness import ROOT, Harness
from tools.machine import find_free_port

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PYTHONS = ["python3.15", "python3.12"]
SETUP = "cuda.start(); a, b = buffer(1000), buffer(1 << 20, 5)"
STEP = "cuda.launch('mix', a, b, 1000, 7); contents(a, 1000), contents(b, 1 << 20)"
# Many modules read a data file as they are imported. Those that need an extra cannot be tried.
IMPORT_ALL = """
import concordia.adapters, importlib, sys
sys.path += concordia.adapters.__path__
for name in sys.argv[1:]:
    try:
        assert importlib.import_module(name).__file__.startswith(sys.prefix), name
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] not in ("torch", "transformers", "peft", "sglang", "vllm"):
            raise
"""
# It prints 1 only if the second attempt finds what the first one saved.
RESTARTED_PROGRAM = """
import concordia, numpy
state = numpy.zeros(4096, int)
with concordia.Session() as session:
    session.register("state", state)
    if not session.restore():
        state += 1
        session.checkpoint({"saved": True}).wait()
        raise SystemExit(3)
print(state.min())
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds a clone, its sdist and a wheel built from that. The environment has no path to ROOT."""
    for python in PYTHONS:
        if not shutil.which(python) or subprocess.run([python, "--version"]).returncode:
            pytest.skip(f"it needs {python}")
    directory = tmp_path_factory.mktemp("install")
    shutil.copytree(fake_driver.build(), directory / "driver")
    shutil.copytree(ROOT / "tests/programs", directory / "tests/programs")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("PYTHON", "CONCORDIA_", "VIRTUAL_ENV")):
                patch.delenv(name)
        patch.setenv("LD_LIBRARY_PATH", str(directory / "driver"))
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        patch.chdir(directory)
        run_command("git", "clone", ROOT, "clone")
        run_command(PYTHONS[0], "-m", "venv", "builder")
        run_command("builder/bin/pip", "install", "build")
        run_command("builder/bin/python", "-m", "build", "--outdir=dist", "clone")
        yield directory


def run_command(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_files(bin_directory):
    project = tomllib.loads(Path("clone/pyproject.toml").read_text())
    packages = project["tool"]["importlinter"]["root_packages"]
    files = list(map(Path, run_command("git", "-C", "clone", "ls-files", *packages).split()))
    (site,) = bin_directory.parent.glob("lib/python*/site-packages")
    assert not [each for each in files if "shim" not in each.parts and not (site / each).exists()]
    modules = [
        ".".join(each.with_suffix("").parts).removesuffix(".__init__")
        for each in files
        if each.suffix == ".py" and each.stem != "__main__"
    ]
    run_command(bin_directory / "python", "-c", IMPORT_ALL, *modules)
    for name in project["project"]["scripts"]:
        run_command(bin_directory / name, "--help")


def check_recovery(harness, bin_directory, program_python):
    port, concordia = find_free_port(), bin_directory / "concordia"
    command = [program_python, "-m", "tests.programs.console"]
    launcher = [
        bin_directory / "concordia-run",
        "--quiet",
        "--hooks=all",
        f"--metrics={port}",
        "--",
    ]
    baseline = harness.start("plain", command, working_directory=Path.cwd())
    protected = harness.start("protected", [*launcher, *command], working_directory=Path.cwd())
    assert protected.request("import importlib.util; importlib.util.find_spec('concordia')") is None
    assert protected.request(f"{SETUP}; {STEP}") == baseline.request(f"{SETUP}; {STEP}")
    run_command(concordia, "checkpoint", str(protected.child.pid))
    assert protected.request(f"fault(b, 4000); {STEP}") == baseline.request(STEP)
    run_command(concordia, "inject", "--lose-memory", str(protected.child.pid))
    assert protected.request(STEP) == baseline.request(STEP)
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200
    statuses = json.loads(run_command(concordia, "status", "--json"))
    pid = protected.request("import os; os.getpid()")
    assert [each["recoveries"] for each in statuses if each["pid"] == pid] == [2]
    protected.finish()


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
@pytest.mark.parametrize(("python", "other_python"), [PYTHONS, PYTHONS[::-1]])
def test_an_installation_works(directory, tmp_path, source, python, other_python):
    requirement = {
        "wheel": next(directory.glob("dist/*.whl")),
        "sdist": next(directory.glob("dist/*.tar.gz")),
        "git": f"git+{(directory / 'clone').as_uri()}",
    }[source]
    with TemporaryDirectory() as environments, Harness(tmp_path) as harness:
        bin_directory = Path(environments, "concordia's own/bin")
        run_command(python, "-m", "venv", bin_directory.parent)
        run_command(other_python, "-m", "venv", "--without-pip", f"{environments}/program")
        run_command(bin_directory / "pip", "install", "--no-compile", requirement)
        check_files(bin_directory)
        check_recovery(harness, bin_directory, f"{environments}/program/bin/python")
        run_command(bin_directory / "concordia", "doctor")
        restart = [bin_directory / "concordia-run", "--restart=1", bin_directory / "python"]
        assert run_command(*restart, "-c", RESTARTED_PROGRAM) == "1\n"
