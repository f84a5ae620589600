"""torchrun jobs give their plain results across faults that overwrite weights or KV."""

import pytest

from tools.benchmark.workloads.nccl_job import measure_peer_death, run_pair

pytestmark = pytest.mark.requires("torch")


@pytest.mark.parametrize(("split", "rank_count"), [("tensor", 2), ("tensor", 4), ("pipeline", 3)])
def test_logits_are_equal_and_recoveries_leak_nothing(harness, split, rank_count):
    _, protected = run_pair(harness, split, rank_count)
    assert not protected.process.read_events("not_unloaded")
    print(growth := protected.compute_growth())
    assert max(growth["threads"], growth["descriptors"]) < 0.5
    assert growth["address_gib"] < 1


def test_a_fault_while_the_peer_is_blocked_on_a_full_queue(harness):
    _, protected = run_pair(harness, "deep_queue", 2)
    # With fewer calls, the fault came before the peer had filled its queue.
    assert max(event["replayed"] for event in protected.process.read_events("recovered")) > 500


def test_the_death_of_a_peer_is_an_error(harness):
    assert measure_peer_death(harness) < 30  # NCCL's own timeout is minutes
