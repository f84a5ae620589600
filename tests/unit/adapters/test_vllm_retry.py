"""Faults in and between steps, and during a recovery."""

import random
import sys
from types import SimpleNamespace as Namespace

import pytest
from concordia_retry import supervisor
from concordia_retry.errors import RetryRefusedError

from concordia.control import ADAPTER_EVENTS
from tests.fakes.vllm.core import (
    LORA_MODULES,
)
from tests.fakes.vllm.scheduler import BLOCK_SIZE
from tests.fakes.vllm.server import raise_error


def test_without_a_fault_there_is_one_baseline(start_server, gpu, expected, is_async):
    assert start_server({"is_async": is_async}).finish_requests() == expected
    assert (gpu.is_enabled, len(gpu.baselines)) == (True, 1)
    assert not (gpu.retries or gpu.gap_reasons or gpu.get_step_status())


def test_what_the_warm_up_wrote_is_not_reported_as_damage(start_server, gpu):
    server = start_server()
    gpu.inject_fault()
    server.run_steps(1)
    assert gpu.retries == [(0, 0)]


@pytest.mark.parametrize("skip_count", [0, 3, 6])
@pytest.mark.parametrize("point", ["forward", "sample", "kv_handler", "copy", "wait", "accepted"])
def test_a_fault_in_a_step_changes_no_output(
    start_server, gpu, expected, point, skip_count, is_async
):
    server = start_server({"is_async": is_async})
    gpu.add_hook(point, gpu.inject_fault, skip_count)
    assert server.finish_requests() == expected
    assert len(gpu.retries) == 1
    assert not server.module.logged_errors


@pytest.mark.parametrize("step_count", [1, 2, 5])
def test_a_fault_between_steps_changes_no_output(start_server, gpu, expected, step_count, is_async):
    server = start_server({"is_async": is_async})
    server.run_steps(step_count)
    gpu.inject_fault()
    server.run_steps(1, step_seconds=0)
    assert gpu.retries == [(2, 0)]
    assert server.finish_requests() == expected


def test_only_damaged_blocks_are_computed_again(start_server, gpu, expected):
    server = start_server({"is_async": False})
    server.run_steps(5)
    server.runner.kv_rows[BLOCK_SIZE + 1, 1, 2] ^= 1 << 9
    gpu.inject_fault()
    server.core.collective_rpc(int)
    blocks = server.core.scheduler.kv_cache_manager.block_pool.blocks
    assert [each.block_id for each in blocks if each.block_hash] == [0, 3]
    assert gpu.retries == [(2, 1)]
    assert server.finish_requests() == expected


@pytest.mark.parametrize("seed", range(10))
def test_random_faults_that_write_kv_change_no_output(start_server, gpu, expected, seed):
    generator = random.Random(seed)
    server = start_server({"is_async": bool(seed % 2)})

    def write_and_fault():
        generator.choice(server.runner.kv_rows)[generator.randrange(2)] += 1
        gpu.inject_fault()

    for point in generator.choices(["forward", "sample", "kv_handler", "copy", "wait"], k=3):
        gpu.add_hook(point, write_and_fault, generator.randrange(3))
    assert server.finish_requests() == expected
    assert sum(damaged_block_count for _, damaged_block_count in gpu.retries)


@pytest.mark.parametrize("raises_error", [False, True])
def test_a_fault_during_a_recovery_repeats_it(start_server, gpu, expected, raises_error):
    server = start_server()
    server.run_steps(4)

    def write_and_fault():
        server.runner.kv_rows[0] += 1
        gpu.inject_fault()
        if raises_error:
            raise_error()

    gpu.inject_fault()
    gpu.add_hook("kv_handler", write_and_fault)
    assert server.finish_requests() == expected
    assert [damaged_block_count for _, damaged_block_count in gpu.retries] == [1]


def test_an_error_during_a_recovery_refuses_it(start_server, gpu):
    server = start_server()
    gpu.inject_fault()
    gpu.add_hook("kv_handler", raise_error)
    with pytest.raises(RetryRefusedError, match="host code failed"):
        server.run_steps(1)
    assert (gpu.refusals, gpu.retries) == (["ValueError('host code failed')"], [])


def test_a_fault_that_always_repeats_is_refused(start_server, gpu):
    server = start_server()
    for _ in range(1000):
        gpu.add_hook("sample", gpu.inject_fault)
    with pytest.raises(RetryRefusedError, match="every batch faults"):
        server.run_steps(1000)
    assert len(gpu.refusals) == 1


@pytest.mark.parametrize("point", ["forward", "wait"])
def test_an_error_in_a_step_without_a_fault_propagates(start_server, gpu, point, is_async):
    server = start_server({"is_async": is_async})
    gpu.add_hook(point, raise_error, 2)
    with pytest.raises(ValueError, match="host code failed"):
        server.finish_requests()
    assert not (gpu.is_in_step or gpu.retries or gpu.refusals)
    assert len(server.module.logged_errors) == (point == "wait")


@pytest.mark.parametrize("point", ["forward", "copy", "wait"])
def test_an_error_in_a_step_after_a_fault_is_retried(start_server, gpu, expected, point, is_async):
    server = start_server({"is_async": is_async})
    gpu.add_hook(point, lambda: (gpu.inject_fault(), raise_error()), 2)
    assert server.finish_requests() == expected
    assert len(gpu.retries) == 1


def test_a_fault_invalidates_the_flags_that_skip_uploads(start_server, gpu):
    server = start_server(version="0.36.0")
    server.runner.block_tables._num_dirty_rows = 1
    server.runner.sampler.thinking_budget_state = budget_state = Namespace(_budget_dirty=False)
    gpu.inject_fault()
    server.run_steps(1)
    assert server.runner.block_tables._num_dirty_rows == server.runner.max_num_reqs
    assert budget_state._budget_dirty


def test_lora_slots_are_loaded_again_after_a_fault(start_server, gpu):
    server = start_server({"lora_config": Namespace()})
    manager = server.runner.lora_manager._adapter_manager
    manager._pin_lora_in_gpu_cache(1)
    manager.use_adapters(2, 3)
    gpu.inject_fault()
    server.run_steps(1)
    assert manager.slots == manager._active_adapters.pinned_items == {1}
    manager.use_adapters(2, 3)
    assert (manager.slots, manager.mapping) == ({1, 2, 3}, (2, 3))


@pytest.mark.parametrize("lora_config", [None, Namespace()])
def test_lora_weights_stay_out_of_pinned_memory(start_server, lora_config):
    start_server({"lora_config": lora_config})
    is_pinned = {sys.modules[name].PIN_MEMORY for name in LORA_MODULES}
    assert is_pinned == {lora_config is None}


def test_a_retry_is_timed_once_up_to_the_next_output(start_server, gpu, monkeypatch, is_async):
    events = []
    monkeypatch.setattr(supervisor, "report_event", lambda *name, **rest: events.append(rest))
    server = start_server({"is_async": is_async})
    server.run_steps(3)
    gpu.inject_fault()
    server.finish_requests()
    _, fields = events
    assert fields.keys() == ADAPTER_EVENTS["retry_timed"]
    assert list(fields["phases"]) == ["discard", "coverage", "verify", "launch", "output"]
    assert fields["token_count"] >= 2
