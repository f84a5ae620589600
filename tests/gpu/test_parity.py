"""The erasure codes' kernels."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from concordia import Worker
from concordia.parity import Code
from concordia.parity.operators import Operator
from tools.benchmark.workloads.shards import are_equal, create_shards, drop_shards

pytestmark = pytest.mark.isolated
UNALIGNED_SIZE = 100_003


def format_id(value):
    return f"{value.scheme}-{value.data}-{value.parity}" if isinstance(value, Code) else None


@pytest.mark.parametrize(
    "code",
    [Code(8, 2), Code(8, 1, "xor"), Code(3, 3), Code(4, 2, "rdp"), Code(8, 2, "rdp")],
    ids=format_id,
)
def test_every_loss_at_aligned_and_unaligned_addresses(code):
    data = create_shards(code.data, UNALIGNED_SIZE)
    shards = data + code.encode(data)
    shifted = [torch.cat([shard[:1], shard])[1:] for shard in shards]
    host_parity = [shard.cuda() for shard in code.encode([shard.cpu() for shard in data])]
    assert are_equal(shards[code.data :], host_parity)
    assert are_equal(code.encode(shifted[: code.data]), host_parity)

    def check_loss(lost):
        for each in shards, shifted:
            assert are_equal(code.reconstruct(drop_shards(each, lost)), data), lost

    counts = range(1, code.parity + 1)
    losses = [lost for n in counts for lost in itertools.combinations(range(len(shards)), n)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # compiles in parallel
        list(pool.map(check_loss, losses))


def test_kernels_run_on_the_current_stream():
    """A kernel on any other stream would run before the data is written."""
    code, (final, data) = Code(8, 2), (create_shards(8, UNALIGNED_SIZE) for _ in range(2))
    expected = code.encode(final)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for shard, contents in zip(data, final, strict=True):
            shard.copy_(contents)
        assert are_equal(code.encode(data), expected)


def test_a_captured_graph_replays_on_other_data():
    warm_code = Code(8, 2)
    shards = create_shards(8, 100_002)
    warm_code.reconstruct(drop_shards(shards + warm_code.encode(shards), (0, 2)))
    for code in warm_code, Code(6, 2, "rdp"):  # the second is compiled during the capture
        data = [shard.view(torch.bfloat16) for shard in create_shards(code.data, 100_002)]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            rebuilt = code.reconstruct(drop_shards(data + code.encode(data), (0, 2)))
        for _ in range(2):
            expected = [shard.view(torch.uint8).random_(256) for shard in data]
            graph.replay()
            assert are_equal([shard.view(torch.uint8) for shard in rebuilt], expected)


@pytest.mark.parametrize(
    ("code", "block_count"), [(Code(8, 2), 1), (Code(4, 2, "rdp"), 8)], ids=format_id
)
def test_operators_encode_and_rebuild_in_a_worker(code, block_count):
    operators = [Operator(code, "encode"), Operator(code, "rebuild", (0, 2))]
    with Worker(blocks=block_count) as worker:
        for operator in operators:
            worker.install(operator.name, operator.source)
        for offset in 0, 1:
            buffers = create_shards(code.data + code.parity, UNALIGNED_SIZE)
            shards = [buffer[offset:] for buffer in buffers]
            expected = [shard.clone() for shard in shards[: code.data]]
            expected += code.encode(expected)
            for operator in operators:
                task = torch.tensor(operator.task(shards), device="cuda")
                torch.cuda.synchronize()
                worker.wait(worker.submit(operator.name, task.data_ptr()), timeout=10)
                assert are_equal(shards, expected)
                shards[0].zero_(), shards[2].zero_()
