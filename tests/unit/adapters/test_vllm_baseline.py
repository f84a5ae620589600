"""When a baseline is taken, and what it covers."""

import gc
from itertools import pairwise

import pytest
from concordia_retry.errors import RetryRefusedError

from tests.fakes.vllm.server import raise_error


def test_the_baseline_leaves_out_the_kv_pool_and_free_blocks(start_server, gpu):
    free_address = gpu.allocate(1234).address
    runner = start_server().runner
    (baseline,) = gpu.baselines
    assert baseline.saved == {(runner.weights.address, runner.weights.size)}
    assert (free_address, 1234) in baseline.excluded
    assert (runner.kv_block.address, runner.kv_block.size) in baseline.excluded


def test_a_new_tensor_brings_a_new_baseline(start_server, gpu, expected, is_async):
    server = start_server({"is_async": is_async})
    server.run_steps(2)
    constant, weights = gpu.allocate(4096), server.runner.weights
    server.run_steps(1)
    assert gpu.baselines[1].saved == {(each.address, each.size) for each in (weights, constant)}
    assert "4096 bytes" in gpu.gap_reasons[0]
    gpu.inject_fault()
    assert server.finish_requests() == expected
    assert (len(gpu.baselines), len(gpu.retries)) == (2, 1)


def test_memory_allocated_outside_pytorch_brings_a_new_baseline(start_server, gpu, expected):
    server = start_server()
    server.run_steps(2)
    gpu.external_bytes += 8192
    server.run_steps(1)
    gpu.inject_fault()
    assert server.finish_requests() == expected
    assert len(gpu.baselines) == 2


@pytest.mark.parametrize("is_external", [False, True])
def test_a_fault_before_that_baseline_is_refused_and_stays_refused(start_server, gpu, is_external):
    server = start_server()
    server.run_steps(3)
    constants = [] if is_external else [gpu.allocate(4096)]
    gpu.external_bytes += 4096 * is_external
    gpu.inject_fault()
    output_count = sum(map(len, server.outputs.values()))
    with pytest.raises(RetryRefusedError, match=r"4096 bytes .* after the last baseline"):
        server.run_steps(1)
    constants.clear()
    gpu.external_bytes = 0
    with pytest.raises(RetryRefusedError):
        server.run_steps(1, step_seconds=0)
    with pytest.raises(RetryRefusedError):
        server.core.collective_rpc(raise_error)
    assert sum(map(len, server.outputs.values())) == output_count
    assert (len(gpu.refusals), gpu.retries) == (1, [])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_tensor_that_only_a_reference_cycle_holds_is_no_reason_to_refuse(
    start_server, gpu, request, is_frozen
):
    server = start_server()
    cycle = [gpu.allocate(4096)]
    cycle.append(cycle)
    if is_frozen:
        gc.freeze()
        request.addfinalizer(gc.unfreeze)
    del cycle
    gpu.inject_fault()
    server.run_steps(1)
    assert len(gpu.retries) == 1


def test_a_tensor_in_a_block_that_garbage_held_at_the_baseline_is_not_covered(start_server, gpu):
    server = start_server()
    cycle = [gpu.allocate(4096)]
    cycle.append(cycle)
    del cycle
    gpu.has_journal = True
    server.run_steps(1)
    gc.collect()
    server.runner.constant = gpu.allocate(4096)
    gpu.inject_fault()
    with pytest.raises(RuntimeError, match="after the last baseline"):
        server.run_steps(1)


def test_a_tensor_from_the_last_steps_is_saved_before_the_engine_goes_idle(start_server, gpu):
    server = start_server()
    server.run_steps(2)
    server.runner.constant = gpu.allocate(4096)
    while server.core.scheduler.requests or server.core.batch_queue:
        server.run_steps(1, step_seconds=0)
    assert (server.runner.constant.address, 4096) in gpu.baselines[-1].saved


def test_a_fault_during_a_baseline_is_retried_from_the_previous_one(start_server, gpu, expected):
    server = start_server()
    server.run_steps(3)
    gpu.has_journal = True
    gpu.add_hook("baseline", gpu.inject_fault)
    server.run_steps(1)
    assert (len(gpu.baselines), len(gpu.retries)) == (1, 1)
    assert server.finish_requests() == expected
    assert len(gpu.baselines) == 2


def test_a_baseline_that_was_not_committed_covers_no_new_tensor(start_server, gpu):
    server = start_server()
    server.runner.constant = gpu.allocate(4096)
    gpu.add_hook("baseline", gpu.inject_fault)
    with pytest.raises(RetryRefusedError, match="4096 bytes"):
        server.run_steps(1)


def test_a_fault_while_steps_are_drained_for_a_baseline_changes_no_output(
    start_server, gpu, expected
):
    server = start_server()
    server.run_steps(3)
    gpu.has_journal = True
    gpu.add_hook("wait", gpu.inject_fault)
    assert server.finish_requests() == expected
    assert (len(gpu.retries), gpu.get_step_status()) == (1, 0)


def test_a_fault_while_steps_are_drained_for_an_inspection_opens_no_gap(
    start_server, gpu, expected
):
    server = start_server()
    server.run_steps(1)
    server.core.batch_queue[0][0].async_output.sampled_token_ids[0] += 1
    gpu.has_latent_fault = True
    assert server.finish_requests() == expected
    assert (len(gpu.retries), gpu.gap_reasons) == (1, [])


@pytest.mark.parametrize("name", ["in_progress_prompt_logprobs", "token_id_scores"])
def test_no_baseline_is_taken_while_a_prompt_holds_tensors(start_server, gpu, name):
    server = start_server()
    setattr(server.runner.prompt_logprobs_worker, name, {"first": [gpu.allocate(4096)]})
    gpu.has_journal = True
    server.run_steps(3)
    server.core.collective_rpc(int)
    assert len(gpu.baselines) == 1
    getattr(server.runner.prompt_logprobs_worker, name).clear()
    server.run_steps(1)
    assert gpu.baselines[1].saved == gpu.baselines[0].saved


def test_steady_steps_need_no_inspection(start_server, gpu):
    server = start_server()
    server.run_steps(3)
    snapshot_count = gpu.snapshot_count
    server.run_steps(4)
    assert gpu.snapshot_count == snapshot_count


@pytest.mark.parametrize("cause", ["tensor", "journal"])
def test_the_rate_of_baselines_is_limited(start_server, gpu, cause):
    server, constants, times = start_server(), [], []
    server.core.scheduler.has_requests = lambda: True  # an idle engine has no limit
    server.finish_requests()
    server.run_steps(1, step_seconds=60)
    for _ in range(80):
        baseline_count = len(gpu.baselines)
        if cause == "tensor":
            constants.append(gpu.allocate(4096))
        else:
            gpu.has_journal = True
        server.run_steps(1, step_seconds=0.125)
        times += [gpu.seconds] * (len(gpu.baselines) - baseline_count)
    intervals = [later - earlier for earlier, later in pairwise(times)]
    assert intervals[:7] == pytest.approx([0.125] * 7)
    assert intervals[-5:] == pytest.approx([1] * 5)

    server.run_steps(10, step_seconds=0.125)  # the postponed baseline needs no new cause
    assert len(gpu.baselines[-1].saved) == 1 + len(constants)
    assert not gpu.get_step_status()


def test_a_full_log_delays_no_step_and_a_baseline_follows_once_it_fits(
    start_server, gpu, expected, is_async
):
    gpu.is_log_full, freed = True, gpu.allocate(1 << 24)
    server = start_server({"is_async": is_async})
    server.run_steps(3)
    snapshot_count = gpu.snapshot_count
    server.run_steps(2, step_seconds=10)
    assert (gpu.snapshot_count, gpu.rejected_baseline_count) == (snapshot_count, 1)
    del freed
    server.run_steps(1)
    assert gpu.rejected_baseline_count == 2  # it told the supervisor what to exclude
    server.runner.constant, gpu.is_log_full = gpu.allocate(4096), False
    server.run_steps(1, step_seconds=0)
    assert (server.runner.constant.address, 4096) in gpu.baselines[0].saved
    server.runner.kv_rows[1, 1, 2] ^= 1  # written during the gap
    gpu.inject_fault()
    assert server.finish_requests() == expected
    assert gpu.retries[0][1]


def test_steps_go_on_after_protection_ends(start_server, gpu, expected):
    server = start_server()
    gpu.has_protection_ended, server.runner.constant = True, gpu.allocate(4096)
    snapshot_count = gpu.snapshot_count
    assert server.finish_requests() == expected
    assert gpu.snapshot_count == snapshot_count
