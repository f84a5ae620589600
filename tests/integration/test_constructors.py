"""CUDA calls in a library's constructor, which holds the lock that loading a standby needs."""

import subprocess

import pytest

from tests.conftest import ROOT
from tests.support.console_sources import ILLEGAL_ADDRESS, NO_CHECKPOINTS

START = "cuda.start(), buffer(64)"
GET_FREE_MEMORY = "cuda.cuMemGetInfo(*[ctypes.byref(ctypes.c_size_t())] * 2)"
FAULT = "fault(), cuda.status('cuCtxSynchronize')"


@pytest.fixture
def wrap_in_constructor(tmp_path):
    library = tmp_path / "constructor.so"
    source = ROOT / "tests/programs/constructor.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)

    def wrap_in_constructor(expression):
        """The source gives the last item of the tuple `expression`."""
        return f"""
            import os; results = []
            callback = ctypes.CFUNCTYPE(None)(lambda: results.extend(({expression})))
            os.environ["CALLBACK"] = str(ctypes.cast(callback, ctypes.c_void_p).value)
            ctypes.CDLL({str(library)!r}) and results[-1]
        """

    return wrap_in_constructor


def test_a_constructor_may_start_cuda_and_fault(start_program, wrap_in_constructor):
    """With checkpoints, the shim's own thread could see the fault first, as in the next test.

    The programs run concurrently, since each waits for several timeouts.
    """
    programs = [
        start_program(**NO_CHECKPOINTS),
        start_program(**NO_CHECKPOINTS, CONCORDIA_UNLOAD_DRIVERS="0"),
    ]
    for program in programs:
        program.send(wrap_in_constructor(f"{START}, {GET_FREE_MEMORY}, {FAULT}, {FAULT}"))
        program.send(f"{GET_FREE_MEMORY}, {FAULT}")
    for program in programs:
        assert program.result() == 0
        assert program.result()[-1] == 0
        program.wait_for("recovered", 3)
        assert program.finish() == 0


def test_a_fault_that_the_shim_sees_first_causes_no_hang(start_program, wrap_in_constructor):
    program = start_program()
    program.execute("cuda.cuInit(0)")
    program.send(wrap_in_constructor(f"{START}, input(), cuda.status('cuCtxSynchronize')"))
    program.wait_for("protected")
    program.operate("inject")
    program.wait_for("fault")
    program.send("")
    assert program.result() == ILLEGAL_ADDRESS["error"]
    assert "constructor" in program.wait_for("refused")["reason"]


def test_a_constructor_may_create_a_communicator(start_job, wrap_in_constructor):
    job = start_job(1)
    assert job.run_on_rank(0, wrap_in_constructor("nccl.join(nccl.create_id(), 1, 0), 5")) == 5


def test_a_constructor_may_exit(start_program, wrap_in_constructor):
    program = start_program()
    with pytest.raises(AssertionError):  # there is no result
        program(wrap_in_constructor(f"{START}, time.sleep(0.2), ctypes.CDLL(None).exit(7)"))
    assert program.finish() == 7


def test_a_standby_that_a_constructor_interrupts_causes_no_hang(
    start_program, wrap_in_constructor, tmp_path
):
    program = start_program()
    program.execute(f"""
        import os; cuda.cuInit(0); path = os.environ["FAKE_INIT_FILE"] = "{tmp_path}/fifo"
        os.mkfifo(path); {START}; fifo = open(path, "w")
    """)
    expression = f"fifo.close(), {GET_FREE_MEMORY}, {FAULT}"
    assert program(wrap_in_constructor(expression)) == ILLEGAL_ADDRESS["error"]
    assert "constructor" in program.wait_for("refused")["reason"]
    assert program.finish() == 0
