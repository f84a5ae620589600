"""Real programs run plain and under concordia-run in lockstep, with five injected faults.

Each needs about 3 GiB of GPU memory, so `-n` can run up to 14 at once. For llama.cpp, COMPAT_LLAMA
must name the prefix of a CUDA build, with a model.gguf beside its include and lib.
"""

import fcntl
import os
import random
import shutil
import subprocess
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from concordia.errors import RequestRejectedError
from tools.harness import ProcessError, create_python_command
from tools.machine import find_driver_library

SOURCES = Path(__file__).with_name("programs")
FAULT_COUNT = 5
START_TIMEOUT, STEP_TIMEOUT, INJECTION_TIMEOUT = 75, 30, 4
STANDBY_DELAY = 1.5  # seconds after a recovery, for the next standby to be built
MAX_INJECTION_DELAY = 0.1  # a first step takes much longer than the next
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "JAX_PLATFORMS": "cuda",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.01",
}
ALLOCATORS = {"expandable": "expandable_segments:True", "malloc_async": "backend:cudaMallocAsync"}
TORCH_MODES = [*ALLOCATORS, "compiled", "threads", "loader", "libraries", "out_of_memory"]
RUNTIME_MODES = ["plain", "graph-update", "graph-nodes", "launches", "copies", "variables"]
RUNTIME_MODES += ["callbacks", "pinned", "stream-ordered"]


class Lockstep:
    """programs/steps.py describes the protocol."""

    def __init__(self, harness, command, **environment):
        self._baseline = harness.start("plain", command, None, ENVIRONMENT | environment)
        self.protected = harness.start("protected", command, [], ENVIRONMENT | environment)
        self._step_seconds = 0
        self._can_inject = True

    def run(self):
        """Returns the final state and the number of recoveries."""
        self._run_step(0, timeout=START_TIMEOUT)
        for round_index in range(1, FAULT_COUNT + 1):
            with self._lock_faults():
                self._run_round(round_index)
            time.sleep(STANDBY_DELAY)
        for _ in range(4):
            self._run_step(FAULT_COUNT + 1)
        state = self.protected.wait_until_protected(allow_unprotected=True).state
        for process in self._baseline, self.protected:
            process.finish(STEP_TIMEOUT)
        events = self.protected.read_events("unprotected", "refused")
        return events[-1]["event"] if events else state, self._count_recoveries()

    @contextmanager
    def _lock_faults(self):
        """Under xdist, only one program at a time takes a fault."""
        with Path(__file__).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _count_recoveries(self):
        return len(self.protected.read_events("recovered"))

    def _run_step(self, round_index, target_pid=0, timeout=STEP_TIMEOUT):
        """Returns whether a fault was injected."""
        start_time, is_injected = time.monotonic(), bool(target_pid)
        for process in self._baseline, self.protected:
            process.send(round_index)
        if target_pid:
            time.sleep(random.uniform(0.05, 0.6) * min(self._step_seconds, MAX_INJECTION_DELAY))
            try:
                self.protected.get_client().inject(target_pid)
            except RequestRejectedError as error:
                print(f"round {round_index}: {error}")
                is_injected = False
        expected = self._baseline.read_line(timeout)
        self._step_seconds = time.monotonic() - start_time
        assert self.protected.read_line(timeout) == expected, f"round {round_index}"
        return is_injected

    def _get_target_pid(self):
        status = self.protected.wait_until_protected(allow_unprotected=True)
        return 0 if status.state == "unprotected" else status.pid

    def _run_round(self, round_index):
        """Runs steps until a fault is injected in one, or none can be."""
        recovery_count = self._count_recoveries()
        target_pid = self._can_inject and self._get_target_pid()
        deadline = time.monotonic() + INJECTION_TIMEOUT
        while not self._run_step(round_index, target_pid):
            if not target_pid or time.monotonic() > deadline:
                self._can_inject = False
                return
            target_pid = self._get_target_pid()
        deadline = time.monotonic() + STEP_TIMEOUT
        while self._count_recoveries() == recovery_count:
            if self.protected.read_events("refused") or time.monotonic() > deadline:
                self._run_step(round_index)  # in which the program gets its error
                pytest.fail(f"no recovery followed the fault of round {round_index}")
            time.sleep(0.02)


def assert_protected(lockstep):
    state, recovery_count = lockstep.run()
    assert state == "protected", lockstep.protected.read_log()
    assert recovery_count >= FAULT_COUNT


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Returns a function that compiles a program, once, and returns its path."""
    if not shutil.which("nvcc"):
        pytest.skip("it needs nvcc")
    directory = tmp_path_factory.mktemp("programs")

    def run_nvcc(output_name, source_name, *flags):
        command = ["nvcc", "-std=c++17", "-arch=sm_90", "-o", directory / output_name]
        subprocess.run([*command, SOURCES / source_name, *flags], check=True)
        return directory / output_name

    @cache
    def build_program(name, *flags):
        if name == "llama":
            return run_nvcc(name, "with_llama.cpp", "-cudart=none", *flags, "-lllama")
        if name == "linked":
            run_nvcc("linked.fatbin", "driver.cu", "-fatbin")
            return run_nvcc(name, "driver.cu", f"-Xlinker=--no-as-needed,{find_driver_library()}")
        flags = ["-default-stream=per-thread"] if name == "per-thread" else []
        return run_nvcc(name, "runtime.cu", "-cudart=static", *flags)

    return build_program


@pytest.mark.requires("torch")
@pytest.mark.parametrize("mode", TORCH_MODES)
def test_pytorch(harness, mode):
    command = create_python_command("tests.gpu.programs.with_torch", mode)
    environment = {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[mode]} if mode in ALLOCATORS else {}
    assert_protected(Lockstep(harness, command, **environment))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("jax", marks=pytest.mark.requires("jax")),
        pytest.param("cupy", marks=pytest.mark.requires("cupy")),
        pytest.param("server", marks=pytest.mark.requires("transformers", "fastapi", "openai")),
    ],
)
def test_python_library(harness, name):
    assert_protected(Lockstep(harness, create_python_command(f"tests.gpu.programs.with_{name}")))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("static", mode) for mode in RUNTIME_MODES),
        *(("linked", mode) for mode in ("direct", "pool", "tensor-map")),
        ("per-thread", "threads"),
    ],
)
def test_cuda_program(harness, build, name, mode):
    assert_protected(Lockstep(harness, [build(name), mode]))


@pytest.mark.skipif(not os.environ.get("COMPAT_LLAMA"), reason="COMPAT_LLAMA is not set")
def test_llama_cpp(harness, build):
    prefix = Path(os.environ["COMPAT_LLAMA"]).expanduser().absolute()
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Xlinker=-rpath={prefix}/lib"]
    flags += ["-Xlinker=--allow-shlib-undefined"]  # the linker may not find the driver
    assert_protected(Lockstep(harness, [build("llama", *flags), prefix / "model.gguf"]))


@pytest.mark.parametrize(("mode", "min_recoveries"), [("managed", 0), ("ipc", 0), ("ipc-late", 1)])
def test_an_unsupported_call_ends_protection_harmlessly(harness, build, mode, min_recoveries):
    state, recovery_count = Lockstep(harness, [build("static"), mode]).run()
    assert state == "unprotected"
    assert recovery_count >= min_recoveries


def test_float_atomics_are_recovered_or_refused(harness, build):
    lockstep = Lockstep(harness, [build("static"), "atomics"])
    try:
        assert_protected(lockstep)
    except ProcessError:
        if not (lockstep.protected.read_events("refused") and lockstep.protected.child.returncode):
            raise
