"""Real tensor-parallel vLLM under concordia-run, with its ranks on one GPU."""

import asyncio
import random
from functools import partial

import pytest

from tests.gpu.equality import BATCH_INVARIANT, EqualityCheck, create_bodies
from tools.benchmark import kv_parity
from tools.benchmark.kv_parity import SHARED_GPU
from tools.benchmark.workloads.vllm_server import Server, create_small_pool_flags
from tools.harness import print_progress

pytestmark = [pytest.mark.requires("vllm"), pytest.mark.timeout(1800)]


async def inject_after_random_delay(server, rank_count, operation):
    await asyncio.sleep(random.random())
    await server.inject_fault(operation, rank_count)


async def check_equality(server):
    await server.wait_until_ready()
    check = EqualityCheck(server, create_bodies(["model"], 16))
    await check.record_expected()
    for rank_count, operation in [*[(1, "inject")] * 8, (2, "inject"), (1, "inject-memory-loss")]:
        fault = partial(inject_after_random_delay, server, rank_count, operation)
        await check.check_faults(f"{operation} in {rank_count} ranks", fault)
    await check.check_overwrites(["every allocation"])
    assert not check.failures


@pytest.mark.parametrize("rank_count", [2, 4])
def test_faults_in_random_ranks_change_no_token(harness, rank_count):
    """The model has 4 layers, since each all-reduce on a shared GPU takes 7 to 18 ms."""
    flags = (*create_small_pool_flags(1), *SHARED_GPU, f"--tensor-parallel-size={rank_count}")
    environment = BATCH_INVARIANT | {"CONCORDIA_MAX_RECOVERIES": "100"}
    server = Server(harness, f"ranks-{rank_count}", "4-layer", flags, environment)
    asyncio.run(check_equality(server))


async def check_rebuild(server):
    await server.wait_until_ready()
    expected, prefill_seconds = await kv_parity.time_prefill(server)
    for rank in random.sample(range(kv_parity.RANK_COUNT), 2):
        completion, event = await kv_parity.run_with_memory_loss(server, rank)
        assert (completion.token_ids, completion.logprobs) == (
            expected.token_ids,
            expected.logprobs,
        )
        tokens, memory, speed = kv_parity.describe_rebuild(server, event, prefill_seconds)
        print_progress(f"rank {rank}: {tokens.describe()}; {memory.describe()}; {speed.describe()}")
        assert tokens.is_goal_met
        assert memory.is_goal_met


def test_a_long_context_is_rebuilt_from_parity(harness):
    """The benchmark judges the speed."""
    server = kv_parity.start_server(harness, "0.6B", True, BATCH_INVARIANT)
    asyncio.run(check_rebuild(server))
