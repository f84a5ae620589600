"""Real vLLM under concordia-run. With `-s`, each comparison is logged as it completes.

The tests with a small KV pool can share the GPU: `-n 6 -k "not default_pool"`.
"""

import asyncio
import itertools
import os
import shutil
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from concordia.commands.load import run_clients
from tests.gpu.equality import (
    BATCH_INVARIANT,
    OVERWRITE_TARGETS,
    SMALL_POOL,
    UNVERIFIED,
    WITHOUT_SCRUBBING,
    EqualityCheck,
    create_bodies,
)
from tools.benchmark.workloads import vllm_server
from tools.benchmark.workloads.vllm_server import Server
from tools.harness import ROOT, create_python_command, print_progress

pytestmark = [pytest.mark.requires("vllm"), pytest.mark.timeout(1200)]

FEATURES = ("--enforce-eager", "--enable-sleep-mode", "--enable-lora", "--max-loras=2")


async def check_equality(server):
    await server.wait_until_ready()
    check = EqualityCheck(server, create_bodies(["model"], 96))
    await check.record_expected()
    await check.check_overwrites(OVERWRITE_TARGETS)
    inject = server.inject_fault
    await check.check_faults("lose all memory", partial(inject, "inject-memory-loss"))
    await check.check_faults("a second fault right after the first", inject, inject)
    recovery_count = len(server.read_events("recovered"))
    await inject()
    await server.wait_for_events("recovered", recovery_count + 1)
    check.record("a fault while idle", *await check.run_load(partial(asyncio.sleep, 0)))
    assert not check.failures


async def check_features(server):
    await server.wait_until_ready()
    paths = sorted(server.model_directory.glob("lora*"))
    for path in paths:
        await server.post("/v1/load_lora_adapter", {"lora_name": path.name, "lora_path": str(path)})
    check = EqualityCheck(server, create_bodies(["model", *(path.name for path in paths)], 24))
    await check.record_expected()
    await check.check_overwrites(["workspaces", "every allocation"])

    fault = partial(server.call_worker, "schedule_fault", "every allocation", "0")
    await server.post("/sleep?level=1")
    status = server.get_status()
    details = f"{status.state}: {status.reason}; log of {status.log_bytes} bytes"
    check.record("sleep is a gap", status.state == "gap", details)
    await server.post("/wake_up")
    await check.check_faults("a fault after sleep and wake", fault)

    await server.call_worker("negate_final_norm")
    await server.post("/reset_prefix_cache")
    old_tokens = [each.token_ids for each in check.expected]
    await check.record_expected()
    is_changed = old_tokens != [each.token_ids for each in check.expected]
    check.record("a weight update changes tokens", is_changed, is_changed)
    await check.check_faults("a fault after a weight update", fault)
    assert not check.failures


async def check_inequality(server, target):
    await server.wait_until_ready()
    check = EqualityCheck(server, create_bodies(["model"], 32))
    await check.record_expected()
    await check.check_overwrites([target], expect_equal=False)
    server.require_alive()
    assert not check.failures


async def check_silent_corruption(server):
    await server.wait_until_ready()
    is_done, bodies = False, itertools.cycle(create_bodies(["model"], 256))
    load = asyncio.create_task(run_clients(server.url, 32, bodies, lambda: is_done))
    await asyncio.sleep(12)  # a whole pass over intact memory
    assert not server.read_events("fault")
    for count, target in enumerate(["KV", "weights"], 1):
        await server.call_worker("flip_bit", target)
        flip_time = time.time()
        await server.wait_for_events("retried", count)
        print_progress(f"{server.name}: {target} repaired in {time.time() - flip_time:.1f} s")
    is_done = True
    vllm_server.require_no_errors(await load)
    assert [each["call"] for each in server.read_events("fault")] == ["the KV pool", "the weights"]


def test_a_flipped_bit_is_repaired(harness):
    asyncio.run(check_silent_corruption(Server(harness, "corruption", "0.6B", SMALL_POOL)))


def test_equality_small(harness):
    server = Server(harness, "equality-small", "0.6B", SMALL_POOL, BATCH_INVARIANT)
    asyncio.run(check_equality(server))


def test_features(harness):
    server = Server(harness, "features", "0.6B", SMALL_POOL + FEATURES, BATCH_INVARIANT)
    asyncio.run(check_features(server))


@pytest.mark.parametrize("target", UNVERIFIED, ids=["kv", "weights"])
def test_unverified(harness, target):
    """The comparison must fail in a copy of Concordia that does not verify `target`."""
    source_root = Path(harness.enter_context(TemporaryDirectory()), "source")
    shutil.copytree(ROOT, source_root, ignore=shutil.ignore_patterns(".*", "build"))
    for path, line, replacement in UNVERIFIED[target], WITHOUT_SCRUBBING:
        source = (ROOT / path).read_text()
        assert source.count(line) == 1, f"{path} does not have the line {line!r}"
        (source_root / path).write_text(source.replace(line, replacement))
    search_path = os.pathsep.join([str(source_root), os.environ.get("PYTHONPATH", "")])
    environment = BATCH_INVARIANT | {"PYTHONPATH": search_path}
    name, flags = "unverified-" + target.replace(" ", "-"), (*SMALL_POOL, "--enforce-eager")
    server = Server(harness, name, "0.6B", flags, environment, working_directory=source_root)
    asyncio.run(check_inequality(server, target))


@pytest.mark.parametrize("multiprocessing", ["1", "0"], ids=["multiprocess", "in_process"])
def test_offline(harness, multiprocessing):
    model_directory = vllm_server.prepare_model("0.6B")
    command = create_python_command("tests.gpu.programs.offline_vllm", model_directory)
    environment = vllm_server.ENVIRONMENT | BATCH_INVARIANT
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = multiprocessing
    program = harness.start("offline", command, [], environment, log_stdout=True)
    program.finish(vllm_server.START_TIMEOUT)


@pytest.mark.parametrize("shape", ["0.6B", "8B"])
def test_equality_with_default_pool(harness, shape):
    asyncio.run(check_equality(Server(harness, f"equality-{shape}", shape, (), BATCH_INVARIANT)))


@pytest.mark.parametrize("shape", ["0.6B", "8B"])
def test_no_request_fails_with_default_pool(harness, shape):
    server = Server(harness, f"faults-{shape}", shape)
    asyncio.run(server.wait_until_ready())
    vllm_server.require_no_errors(asyncio.run(server.run_load_with_faults()))
