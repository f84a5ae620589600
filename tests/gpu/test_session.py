"""Named state and the resident worker."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

from concordia import MissedWrite, OperatorRefused, PagedKV, Session, Worker
from jit_handlers.device import Device, DriverError
from tools.benchmark import session as session_benchmark
from tools.benchmark.workloads.operators import COUNTER_SOURCE, MANY_REGISTERS_SOURCE, MATH_SOURCE
from tools.fuzz.session import Buffer, run_random_program
from tools.harness import create_python_command

pytestmark = pytest.mark.isolated


@pytest.mark.parametrize("memories", ["gpu", "gpu_and_host"])
def test_all_handlers_sizes_and_alignments_match_the_model(memories):
    devices, seeds = (
        ([Device()], range(6)) if memories == "gpu" else ([Device(), None], range(6, 9))
    )
    for seed in seeds:
        with TemporaryDirectory() as directory:
            run_random_program(directory, devices, seed)


def test_a_session_works_under_concordia_run(harness):
    command = create_python_command("tools.fuzz.session", "--seeds=1", "gpu")
    harness.start("program", command, []).finish()


def test_the_benchmarks_cases_give_correct_results(harness):
    """One dirty page, paged pools of 1 and 32 GiB, and tasks from C. They assert their results."""
    list(session_benchmark.measure(harness))


def test_each_task_runs_once_while_its_operator_is_swapped():
    """Each version adds to another half of one word, so the halves count its tasks."""
    counter, stop = Buffer(Device(), (1,), width=8), threading.Event()
    counter.write(0, np.zeros(1, np.uint64))

    def submit_tasks():
        count = 0
        while not stop.is_set():
            ticket, count = worker.submit("tally", counter.address), count + 1
            if count % 500 == 0:
                worker.wait(ticket, timeout=20)
                time.sleep(count % 3 * 1e-4)  # around the lease, so that the worker often exits
        return count

    with Worker(lease=1e-4) as worker, ThreadPoolExecutor() as threads:
        worker.install("tally", COUNTER_SOURCE % 1)
        producers = [threads.submit(submit_tasks) for _ in range(2)]
        try:
            for swap in range(1, 21):
                worker.install("tally", COUNTER_SOURCE % (1 << 32 * (swap % 2)))
            for source in "OPERATOR(tally) { nonsense }", MANY_REGISTERS_SOURCE % {"n": 400}:
                with pytest.raises(OperatorRefused):
                    worker.install("tally", source)
        finally:
            stop.set()
        submitted_count = sum(each.result() for each in producers)
    counts = counter.read().view(np.uint32).tolist()
    assert sum(counts) == submitted_count
    assert min(counts) > 0


def test_operators_with_a_deep_stack_math_and_a_global():
    words, floats = np.arange(256 * 180, dtype=np.uint32), np.arange(1024, dtype=np.float32) / 128
    device = Device()
    word_buffer, float_buffer = (Buffer(device, each.shape, width=4) for each in (words, floats))
    word_buffer.write(0, words)
    float_buffer.write(0, floats)
    with Worker() as narrow, Worker(blocks=4) as wide:
        narrow.install("tally", MANY_REGISTERS_SOURCE % {"n": 180})
        wide.install("waves", MATH_SOURCE)
        narrow.submit("tally", word_buffer.address)
        wide.submit("waves", float_buffer.address)
    expected = words.reshape(256, -1)[:, ::-1].ravel()
    assert np.array_equal(word_buffer.read().view(np.uint32), expected)
    choices = [np.sin(floats.astype(np.float64) * 2**20), 1.1**floats, 2 * floats, floats]
    expected = np.choose(np.arange(1024) % 4, choices)
    assert np.allclose(float_buffer.read().view(np.float32), expected, atol=1e-5)


def test_a_checkpoint_is_ordered_on_the_current_stream(tmp_path):
    stream, tensor = torch.cuda.Stream(), torch.zeros(1 << 20, device="cuda")
    with Session(tmp_path / "state") as session, torch.cuda.stream(stream):
        session.register("t", tensor)
        for _ in range(2):
            session.checkpoint().wait()
            torch.cuda._sleep(1)
            tensor.fill_(0)
        torch.cuda._sleep(1_000_000_000)
        tensor.fill_(1)
        pending = session.checkpoint()
        assert not stream.query() and not pending.done()
        tensor.fill_(2)
        pending.wait()
        session.restore()
        assert (tensor == 1).all()
        with pytest.raises(DriverError, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            tensor.fill_(3)
            session.checkpoint()
        assert session.checkpoint().wait().dirty_bytes == 0


@pytest.mark.requires("cupy")
def test_torch_and_cupy_arrays_are_restored_on_the_cpu(tmp_path):
    import cupy

    def create_arrays(device):
        dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.int64, torch.uint8
        raw = (torch.randint(256, (8 * 5001,), dtype=torch.uint8, device=device) for _ in dtypes)
        return {str(dtype): each.view(dtype)[1:] for dtype, each in zip(dtypes, raw, strict=True)}

    saved, restored = create_arrays("cuda"), create_arrays("cpu")
    saved["cupy"], restored["cupy"] = cupy.arange(9999, dtype="f4")[3:], np.zeros(9996, "f4")
    saved["mixed"], restored["mixed"] = torch.rand(77), torch.zeros(77, device="cuda")
    for regions in saved, restored:
        with Session(tmp_path / "state") as session:
            for name, array in regions.items():
                session.register(name, array)
            session.restore()
            session.checkpoint()
    for name in saved:
        pair = (torch.as_tensor(each[name]).cpu().view(torch.uint8) for each in (saved, restored))
        assert torch.equal(*pair), name


def test_a_write_that_was_not_marked_is_an_error(tmp_path):
    pool, dirty = torch.ones(64, 4096, device="cuda"), torch.zeros(64, dtype=bool, device="cuda")
    with Session(tmp_path / "state") as session:
        session.register("kv", pool, PagedKV(dirty))
        session.checkpoint()
        pool[40] = 2
        with pytest.raises(MissedWrite, match=f"byte {40 * 16384},"):
            session.checkpoint().wait()
        session.restore()
    assert (pool == 1).all()


def test_no_deadlock_beside_a_busy_worker(tmp_path):
    counter, stop = torch.zeros(1, dtype=torch.int64, device="cuda"), threading.Event()
    torch.cuda.synchronize()

    def submit_tasks():
        count = 0
        while not stop.is_set():
            worker.wait(worker.submit("tally", counter.data_ptr()), timeout=30)
            count += 1
        return count

    with Worker() as worker, ThreadPoolExecutor() as threads, Session(tmp_path / "s") as session:
        worker.install("tally", COUNTER_SOURCE % 1)
        session.register("t", tensor := torch.ones(1 << 20, device="cuda"))
        producer = threads.submit(submit_tasks)
        try:
            for function in torch.erf, torch.lgamma, torch.i0, torch.sort, torch.argmax:
                function(torch.rand(32 << 20, device="cuda"))  # its first use loads a module
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
                tensor += 1
                assert session.checkpoint().wait().dirty_bytes == 4 << 20
        finally:
            stop.set()
        count = producer.result()
    assert counter.item() == count
