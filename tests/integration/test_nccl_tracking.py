"""Which NCCL libraries and calls the shim tracks, and that the others still work."""

import shutil
import subprocess

import pytest

from tests.conftest import wait_until
from tests.fakes import fake_driver


def test_nccl_may_be_the_first_to_use_the_gpu(start_program, tmp_path):
    libraries = f"{fake_driver.build()}:{fake_driver.build_nccl()}"
    program = start_program(LD_LIBRARY_PATH=libraries, FAKE_NCCL=str(tmp_path))
    program.execute("""
        from tests.programs.nccl import Nccl
        nccl = Nccl()
        comm = nccl.join(nccl.create_id(), 1, 0)
        cuda.start()
    """)
    program.checkpoint()
    program.execute("x = buffer(8, 1); fault(x, 32); nccl.all_reduce(comm, x, 8); contents(x, 8)")
    program.wait_for("recovered")


def test_an_unknown_call_works_and_ends_protection(start_job_pair):
    protected, assert_same_result = start_job_pair()
    assert_same_result("rank and fault(); steps(1); state()")
    assert_same_result("nccl.query_int('ncclFromTheFuture', comm)")
    assert_same_result("nccl.ncclGroupStart(); steps(1); nccl.ncclGroupEnd(); steps(2); state()")
    wait_until(lambda: len(protected.events("unprotected")) == 2)
    assert all("ncclFromTheFuture" in event["reason"] for event in protected.events("unprotected"))


def test_an_unknown_linked_call_ends_protection_before_it_is_made(start_job, tmp_path):
    source, library = "void ncclFromTheFuture(); void f() { ncclFromTheFuture(); }", tmp_path / "f"
    link = ["-L", fake_driver.build_nccl(), "-l:libnccl.so.2", "-o", library]
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", *link], input=source.encode(), check=True)
    protected = start_job()
    protected.execute_on_all_ranks(f"ctypes.CDLL({str(library)!r}) and None")
    assert protected.join().execute_on_all_ranks("steps(2); state()") == start_job(
        nodes=[]
    ).join().execute_on_all_ranks("steps(2); state()")
    assert (
        "linked to ncclFromTheFuture"
        in wait_until(lambda: protected.events("unprotected"))[0]["reason"]
    )


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"FAKE_NCCL_VERSION": "22105"}, "NCCL is too old"),
        ({"NCCL_GRAPH_REGISTER": "1"}, "NCCL_GRAPH_REGISTER is not 0"),
    ],
)
def test_an_nccl_that_cannot_be_tracked_works_unprotected(start_job, environment, reason):
    protected = start_job(**environment).join()
    assert protected.execute_on_all_ranks("steps(2); state()") == start_job(
        nodes=[]
    ).join().execute_on_all_ranks("steps(2); state()")
    assert reason in wait_until(lambda: protected.events("unprotected"))[0]["reason"]


def test_a_second_nccl_receives_its_own_calls(start_job, tmp_path):
    second = shutil.copy(fake_driver.build_nccl() / "libnccl.so.2", tmp_path)
    source = f"""
        nccl.ncclCommDestroy(comm)
        nccl.library.fake_break_network()  # so a call that reaches this NCCL never returns
        nccl._scope = ctypes.CDLL({second!r})
        comm = nccl.join(nccl.create_id(), 1, 0)
        nccl.ncclBcast(x, WORDS, UINT32, 0, comm, 0); state()
    """
    protected = start_job(1).join()
    assert protected.execute_on_all_ranks(source) == start_job(
        1, nodes=[]
    ).join().execute_on_all_ranks(source)
    assert "its second" in wait_until(lambda: protected.events("unprotected"))[0]["reason"]


def test_an_nccl_that_shares_the_programs_runtime_works_unprotected(start_job, tmp_path):
    runtime, source = tmp_path / "libcudart.so", b"void cudaGetDevice() {}"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", runtime], input=source, check=True)
    libraries = (
        f"{fake_driver.build()}:{fake_driver.build_nccl('-Wl,--no-as-needed', str(runtime))}"
    )
    protected = start_job(LD_LIBRARY_PATH=libraries).join()
    assert protected.execute_on_all_ranks("steps(2); state()") == start_job(
        nodes=[]
    ).join().execute_on_all_ranks("steps(2); state()")
    assert "shared CUDA runtime" in wait_until(lambda: protected.events("unprotected"))[0]["reason"]
