"""Real vLLM across SIGKILLs of its engine, and with poison requests.

`-k cpu` runs with a CPU build of vLLM, and downloads a small model.
"""

import asyncio
import itertools
import json
import random
from functools import partial
from importlib.metadata import version

import pytest

from concordia.commands.load import run_clients
from concordia.commands.load_statistics import compute_token_gaps
from tests.gpu.equality import BATCH_INVARIANT, SMALL_POOL, create_bodies
from tools.benchmark import engine_restart
from tools.benchmark.workloads.vllm_server import CONNECTOR, Server, require_no_errors
from tools.harness import print_progress

pytestmark = [pytest.mark.requires("vllm"), pytest.mark.timeout(1800)]

SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 20}, "minItems": 30}
# On a CPU, vLLM honours seeds only in a batch with no request of temperature 0.
CPU_SAMPLING = [
    {"top_k": 1, "temperature": 1, "ignore_eos": True},
    {"temperature": 1, "ignore_eos": True},
    {
        "top_k": 1,
        "temperature": 1,
        "frequency_penalty": 1.5,
        "repetition_penalty": 1.2,
        "min_tokens": 90,
    },
    {"temperature": 1, "presence_penalty": 1, "structured_outputs": {"json": SCHEMA}},
    {"top_k": 1, "temperature": 1, "stop": ["the end"], "logprobs": 1, "echo": True},
]


async def check_kills(server, bodies):
    await server.wait_until_ready()
    expected = await run_clients(server.url, len(bodies), iter(bodies), bool)
    # On a busy machine, several restarts can pass between two tokens.
    load = partial(run_clients, server.url, len(bodies), itertools.cycle(bodies), token_timeout=900)
    completions, _ = await server.run_with_kills(load, engine_restart.KILL_COUNT)
    require_no_errors([*expected, *completions])
    tokens = {each.body["seed"]: each.token_ids for each in expected}
    assert [each.body for each in completions if each.token_ids != tokens[each.body["seed"]]] == []


@pytest.fixture
def cpu_build():
    if "cpu" not in version("vllm"):
        pytest.skip("it needs a CPU build of vLLM")


def test_kills_change_no_token_on_a_cpu(harness, cpu_build):
    bodies = [
        {"model": "model", "prompt": f"Story {index}: a cat", "max_tokens": 96, "seed": index}
        | CPU_SAMPLING[index % len(CPU_SAMPLING)]
        for index in range(engine_restart.CLIENT_COUNT)
    ]
    asyncio.run(check_kills(engine_restart.start_server(harness, "cpu", "kills", True), bodies))


async def check_saved_kv(server):
    """Each request's one full chunk ends 8 tokens into its output."""
    bodies = [
        {"model": "model", "prompt": [100 + index] * 120, "max_tokens": 64, "seed": index}
        | CPU_SAMPLING[index]
        for index in range(2)
    ]
    await server.wait_until_ready()
    expected = await run_clients(server.url, 2, iter(bodies), bool)
    salted_bodies = (body | {"cache_salt": "killed"} for body in bodies)
    load = asyncio.create_task(run_clients(server.url, 2, salted_bodies, bool))
    kill_token_count = 2 * (64 + random.randrange(24, 40))
    while await server.read_metric("vllm:generation_tokens_total") < kill_token_count:
        assert not load.done()
        await asyncio.sleep(0.01)
    server.kill_engine()
    completions = await load
    require_no_errors([*expected, *completions])
    assert [each.token_ids for each in completions] == [each.token_ids for each in expected]
    assert len(server.read_events("server_engine_restarted")) == 1
    assert await server.read_metric("vllm:external_prefix_cache_hits_total") == 2 * 128
    log = server.process.read_log()
    assert "load failure" not in log and "Concordia's spare" not in log


def test_a_new_engine_loads_the_connectors_kv_on_a_cpu(harness, cpu_build, tmp_path):
    options = {"state_dir": str(tmp_path / "state"), "chunk_tokens": 128}
    connector = json.dumps(CONNECTOR | {"kv_connector_extra_config": options})
    flags = [f"--kv-transfer-config={connector}"]
    asyncio.run(check_saved_kv(engine_restart.start_server(harness, "cpu", "kv", True, flags)))


def test_kills_change_no_token(harness):
    server = Server(harness, "kills", "0.6B", SMALL_POOL, BATCH_INVARIANT)
    asyncio.run(check_kills(server, create_bodies(["model"], 256)))


async def check_poison_requests(server):
    await server.wait_until_ready()
    await server.call_worker("install_poison")
    is_done, bodies = False, create_bodies(["model"], 256)
    await run_clients(server.url, 32, iter(bodies), bool)  # Triton compiles kernels on first use
    clients = run_clients(server.url, 32, itertools.cycle(bodies), lambda: is_done)
    load = asyncio.create_task(clients)
    for index in range(10):
        await asyncio.sleep(random.uniform(0.5, 3))
        body = {"model": "model", "prompt": [1 + index % 3, 100 + index], "max_tokens": 64}
        body["ignore_eos"] = True
        first, resent = await run_clients(server.url, 1, iter([body, body]), bool)
        assert first.error and resent.error
    is_done = True
    require_no_errors(completions := await load)
    assert len(server.read_events("isolated")) == len(server.read_events("quarantined")) == 10
    longest_gap = max(compute_token_gaps(completions))
    print_progress(f"{server.name}: the other requests' longest gap is {longest_gap:.2f} s")


def test_poison_requests_fail_alone(harness):
    asyncio.run(check_poison_requests(Server(harness, "poison", "0.6B", SMALL_POOL)))
