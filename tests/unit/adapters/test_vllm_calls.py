"""Calls between steps: `collective_rpc`, sleep and wake."""

import pytest
from concordia_retry.errors import RetryRefusedError

from tests.fakes.vllm.server import raise_error


def test_a_call_that_writes_gpu_memory_is_followed_by_a_baseline(start_server, gpu):
    server = start_server()
    server.run_steps(2)
    assert server.core.collective_rpc(int, "11", base=2) == [3]
    assert len(gpu.baselines) == 1

    def update_weights():
        gpu.has_journal = not gpu.is_in_step
        raise_error()

    with pytest.raises(ValueError, match="host code failed"):
        server.core.collective_rpc(update_weights)
    assert [each.saved for each in gpu.baselines] == [gpu.baselines[0].saved] * 2


def test_faults_before_and_in_a_call_are_retried_before_it_returns(start_server, gpu, expected):
    server = start_server()
    server.run_steps(3)
    gpu.inject_fault()
    assert server.core.collective_rpc(lambda: len(gpu.retries)) == [1]
    server.core.collective_rpc(gpu.inject_fault)
    assert len(gpu.retries) == 2
    assert server.finish_requests() == expected


def test_a_call_during_which_kv_is_damaged_fails_alone(start_server, gpu, expected):
    server = start_server({"is_async": False})
    server.run_steps(5)

    def damage_kv():
        server.runner.kv_rows[1, 1, 2] ^= 1
        gpu.inject_fault()

    with pytest.raises(RuntimeError, match="may have read it"):
        server.core.collective_rpc(damage_kv)
    assert server.finish_requests() == expected


def test_sleep_opens_a_gap_that_lasts_until_the_engine_wakes(start_server, gpu):
    server = start_server()
    server.finish_requests()
    server.executor.sleep(level=1)
    server.run_steps(3)
    assert gpu.is_gap_open
    server.core.collective_rpc(int)
    assert (gpu.is_gap_open, set(gpu.gap_reasons)) == (True, {"the serving engine is asleep"})
    server.executor.wake_up()
    assert not gpu.get_step_status()


def test_discarding_the_kv_pool_opens_a_gap(start_server, gpu):
    server = start_server(version="0.36.0")
    server.executor.discard(("kv_cache",))
    server.run_steps(1)
    assert gpu.is_gap_open


def test_a_fault_while_the_kv_pool_is_unmapped_is_refused(start_server, gpu):
    server = start_server()
    gpu.add_hook("sleep", gpu.inject_fault)
    with pytest.raises(RetryRefusedError, match="asleep"):
        server.executor.sleep()
