"""NCCL jobs and shared memory on a fake node with several GPUs."""

import random
import subprocess
from contextlib import closing

import pytest

from tests.conftest import find_supervisor, stop_process, wait_until
from tests.fakes import multi_gpu
from tests.support.node_jobs import BUFFER_BYTES, GET_VMM_BYTES, WAIT_FOR_STANDBY, Node

READ_WRITE = 3
ECC_UNCORRECTABLE, CONTAINED = 214, 226
THREE_RANKS_AND_A_SPARE = {"own_gpus": True, "FAKE_DEVICES": "4", "CONCORDIA_SPARE_DEVICE": "3"}
GET_PEER_ACCESS = """
def get_peer_access(address):
    return cuda.new("cuMemGetAccess", (ctypes.c_int * 2)(1, 1), address)
"""
ALLOCATE = "nccl.ncclMemAlloc(ctypes.byref(allocation := ctypes.c_uint64()), 4 * WORDS)"


@pytest.fixture
def node(tmp_path):
    with closing(Node(tmp_path)) as node:
        yield node


def wait_for_reasons(job):
    wait_until(lambda: len(job.events("unprotected")) == len(job.ranks))
    return [event["reason"] for event in job.events("unprotected")]


def list_gpus(job):
    """Each rank's physical GPU, from the fault event of one more recovery."""
    job.checkpoint()
    fault_count = len(job.events("fault", rank=0))
    job.execute_on_all_ranks("rank or fault(); steps(1); state()")
    job.assert_recovered(fault_count + 1)
    return [int(job.events("fault", rank=rank)[-1]["gpu"][-1]) for rank in job.ranks]


def build_plugin(directory, symbol):
    """A plugin that appends a byte to the returned file at each initialization."""
    library, log = directory / "plugin.so", directory / "plugin.log"
    source = f"""
        #include <stdio.h>
        static void (*logger)(void);
        void call_logger(void) {{ logger(); }}
        void {symbol}(void (*new_logger)(void)) {{
            logger = new_logger;
            FILE *log = fopen("{log}", "a"); fputc('x', log); fclose(log);
        }}
    """
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return str(library), log


def test_a_recovery_releases_the_buffers_and_kernels_of_the_dead_nccl(node):
    job = node.start_protected_job()
    expected_bytes = job.execute_on_all_ranks(GET_VMM_BYTES)
    for count in range(1, 5):
        node.inject_random_fault(job, count)
        assert job.execute_on_all_ranks(GET_VMM_BYTES) == expected_bytes
    count_unloads = "ctypes.c_int.in_dll(cuda.library, 'fake_unloaded').value"
    assert job.execute_on_all_ranks(count_unloads) == [2, 2]  # the program's library and NCCL's


@pytest.mark.parametrize("variable", ["FAKE_NCCL_SHM", "NCCL_GDRCOPY_ENABLE"])
def test_a_recovery_keeps_the_buffers_that_nccls_threads_can_access(node, variable):
    job = node.start_protected_job(**{variable: "1"})
    initial_bytes = job.run_on_rank(0, GET_VMM_BYTES)
    node.inject_random_fault(job, 1)
    assert job.run_on_rank(0, GET_VMM_BYTES) == initial_bytes + BUFFER_BYTES


def test_a_destroyed_communicators_buffers_are_not_released_again(node):
    job = node.start_protected_job()
    job.execute_on_all_ranks(f"other = nccl.split(comm, 0); {WAIT_FOR_STANDBY}")
    job.execute_on_all_ranks("nccl.ncclCommDestroy(other)")
    job.checkpoint()
    node.inject_random_fault(job, 1)
    job.execute_on_all_ranks(WAIT_FOR_STANDBY)  # the fake driver aborts on a second release


def test_standby_communicators_are_freed_for_nccls_own_allocation(node):
    job = node.start_protected_job()
    limit = max(job.execute_on_all_ranks(GET_VMM_BYTES))
    job.execute_on_all_ranks(f"os.putenv('FAKE_VMM_LIMIT', '{limit}')")
    node.assert_same_result(job, "steps(2, nccl.split(comm, 0)); state()")
    assert all("NCCL needs the GPU memory" in reason for reason in wait_for_reasons(job))


def test_a_job_that_uses_nvls_keeps_all_multicast_objects_and_is_unprotected(node):
    job = node.start_job(FAKE_MULTICAST="3").join()
    assert all("NCCL_NVLS_ENABLE=0" in reason for reason in wait_for_reasons(job))
    count_bindings = f"{WAIT_FOR_STANDBY}; cuda.library.fake_get_binding_count()"
    assert job.execute_on_all_ranks(count_bindings) == [1, 1]
    node.assert_same_result(job, "[steps(2, nccl.split(comm, 0)) for _ in range(2)]; state()")


def test_a_job_that_turns_nvls_off_is_protected(node):
    job = node.start_protected_job(FAKE_MULTICAST="1", NCCL_NVLS_ENABLE="0")
    node.inject_random_fault(job, 1)


def test_a_job_that_is_allowed_nvls_releases_its_multicast_objects_in_each_recovery(node):
    job = node.start_protected_job(FAKE_MULTICAST="2", CONCORDIA_NVLS="true")
    for count in range(1, 4):
        node.inject_random_fault(job, count)


def test_standby_communicators_are_freed_for_nccls_own_multicast_object(node):
    job = node.start_protected_job(FAKE_MULTICAST="2", CONCORDIA_NVLS="true")
    job.execute_on_all_ranks(WAIT_FOR_STANDBY)
    node.assert_same_result(job, "steps(2, nccl.split(comm, 0)); state()")
    assert all("multicast objects" in reason for reason in wait_for_reasons(job))


def test_a_network_plugin_is_never_initialized_by_a_standby(node, tmp_path):
    library, log = build_plugin(tmp_path, "ncclNetPlugin_v10")
    job = node.start_job(NCCL_NET_PLUGIN=library).join()
    assert all("NCCL_NET_PLUGIN=none" in reason for reason in wait_for_reasons(job))
    node.assert_same_result(job, f"{WAIT_FOR_STANDBY}; steps(3); state()")
    assert len(log.read_text()) == len(job.ranks)


def test_a_job_with_a_tuner_plugin_is_protected(node, tmp_path):
    library, log = build_plugin(tmp_path, "ncclTunerPlugin_v4")
    job = node.start_protected_job(NCCL_TUNER_PLUGIN=library)
    node.inject_random_fault(job, 1)
    assert len(log.read_text()) >= 2 * len(job.ranks)


def test_a_plugins_logger_outlives_the_standby_that_passed_it(node, tmp_path):
    library, _ = build_plugin(tmp_path, "ncclTunerPlugin_v4")
    job = node.start_protected_job(NCCL_TUNER_PLUGIN=library)
    job.execute_on_all_ranks(f"""
        {WAIT_FOR_STANDBY}
        ctypes.CDLL(None).concordia_disable_protection(b"a test")
    """)
    wait_until(lambda: len(job.events("not_unloaded")) == len(job.ranks))
    job.execute_on_all_ranks(f"ctypes.CDLL('{library}').call_logger(); steps(2); state()")


def test_an_nccl_that_uses_legacy_ipc_works_unprotected(node):
    job = node.start_job(NCCL_CUMEM_ENABLE="0").join()
    assert all("NCCL_CUMEM_ENABLE=1" in reason for reason in wait_for_reasons(job))
    node.assert_same_result(job, "steps(3); state()")


def test_a_timeout_from_an_operation_is_recovered(node):
    job = node.start_protected_job()
    step_count = random.Random(1).randrange(20)
    job.run_on_rank(1, f"nccl.library.fake_time_out_after({step_count})")
    node.assert_same_result(job, "steps(30); state()")
    job.assert_recovered(1)


def test_a_user_buffer_can_be_exported_as_a_fabric_handle(node):
    job = node.start_job(1, FAKE_IMEX="1")
    exported = job.run_on_rank(
        0,
        f"""
        {ALLOCATE}
        memory = cuda.new("cuMemRetainAllocationHandle", allocation.value)
        cuda.cuMemExportToShareableHandle(handle := ctypes.create_string_buffer(64), memory, 8, 0)
        handle.value.decode()
        """,
    )
    assert exported == "fabric"


@pytest.mark.parametrize(
    ("environment", "expected_access"),
    [({}, READ_WRITE), ({"FAKE_P2P": "0"}, 0), ({"FAKE_NCCL_VERSION": "23206"}, 0)],
)
def test_a_user_buffer_has_the_peer_access_that_nccl_gives_it(node, environment, expected_access):
    job = node.start_protected_job(**environment)
    job.execute_on_all_ranks(GET_PEER_ACCESS)
    initial_bytes = job.run_on_rank(0, GET_VMM_BYTES)
    assert job.run_on_rank(0, f"{ALLOCATE}; get_peer_access(allocation.value)") == expected_access
    job.run_on_rank(0, "cuda.cuMemcpyDtoD(allocation.value, x, 4 * WORDS)")
    job.run_on_rank(0, "original, x = x, allocation.value")
    node.inject_random_fault(job, 1)
    assert job.run_on_rank(0, "nccl.ncclMemFree(x); x = original") is None
    wait_until(lambda: job.checkpoint() or job.run_on_rank(0, GET_VMM_BYTES) == initial_bytes)


def test_a_user_buffer_supports_legacy_ipc_if_nccl_does_not_use_cumem(node):
    job = node.start_job(1, NCCL_CUMEM_ENABLE="0")
    source = (
        f"{ALLOCATE}; cuda.cuIpcGetMemHandle(ctypes.create_string_buffer(64), allocation.value)"
    )
    assert job.run_on_rank(0, f"{source}; nccl.ncclMemFree(allocation.value)") is None
    (reason,) = wait_for_reasons(job)
    assert reason.endswith("unset CONCORDIA_SUPERVISOR in this one")


def test_peer_access_to_a_pool_covers_blocks_that_were_allocated_earlier(start_program):
    program = start_program(**multi_gpu.get_environment(2))
    program.execute(GET_PEER_ACCESS)
    program.execute("""
        cuda.start()
        pool, block = cuda.new("cuDeviceGetDefaultMemPool", 0), cuda.new("cuMemAllocAsync", 4096, 0)
        grant = lambda device: cuda.cuMemPoolSetAccess(pool, (ctypes.c_int * 3)(1, device, 3), 1)
    """)
    assert program("grant(0); get_peer_access(block)") == 0
    program.checkpoint()
    assert program("grant(1); get_peer_access(block)") == READ_WRITE
    assert "cuMemPoolSetAccess" in program.wait_for("unprotected")["reason"]


@pytest.mark.parametrize(
    ("errors", "expected_gpus"),
    [
        ([CONTAINED, CONTAINED, CONTAINED], [0, 1, 2]),
        ([CONTAINED, ECC_UNCORRECTABLE, CONTAINED], [0, 3, 2]),
        ([0, 0, CONTAINED], [0, 1, 3]),
        ([0, ECC_UNCORRECTABLE, ECC_UNCORRECTABLE], [0, 3, 2]),
    ],
)
def test_at_most_one_rank_moves_to_the_spare_gpu(node, errors, expected_gpus):
    job = node.start_protected_job(3, **THREE_RANKS_AND_A_SPARE)
    node.assert_same_result(job, f"steps({random.Random(sum(errors)).randrange(20)}); state()")
    # With the supervisor stopped, each rank has its own error before a fault is forced.
    with stop_process(find_supervisor(job.children[0].pid)):
        job.execute_on_all_ranks(f"""
            flags.append(ctypes.c_uint32())
            cuda.launch("fail_once", ctypes.addressof(flags[-1]), {errors}[rank], 0)
            while not flags[-1].value: time.sleep(0.001)
        """)
    node.assert_same_result(job, "steps(5); state()")
    job.assert_recovered(1)
    assert list_gpus(job) == expected_gpus


def test_a_rank_whose_gpu_is_lost_moves_to_the_spare(node, tmp_path):
    loss_marker = tmp_path / "loss_marker"
    job = node.start_protected_job(3, FAKE_LOST=str(loss_marker), **THREE_RANKS_AND_A_SPARE)
    node.assert_same_result(job, "steps(3); state()")
    job.execute_on_all_ranks(WAIT_FOR_STANDBY)
    loss_marker.touch()
    node.assert_same_result(job, "steps(3); state()")
    job.assert_recovered(1)
    assert list_gpus(job) == [3, 1, 2]


def test_a_lost_gpu_is_not_recovered_after_another_rank_has_taken_the_spare(node, tmp_path):
    loss_marker = tmp_path / "loss_marker"
    job = node.start_protected_job(3, FAKE_LOST=str(loss_marker), **THREE_RANKS_AND_A_SPARE)
    job.operate(1, "inject-memory-loss")
    node.assert_same_result(job, "steps(3); state()")
    job.assert_recovered(1)
    job.checkpoint()
    job.execute_on_all_ranks(WAIT_FOR_STANDBY)
    loss_marker.touch()
    assert all(isinstance(each, dict) for each in job.run_on_all_ranks("steps(3); state()"))
    (refusal,) = wait_until(lambda: job.events("refused", rank=0))
    assert refusal["reason"] == "another rank uses the spare GPU"
