from types import SimpleNamespace
from unittest.mock import Mock, patch

from concordia.supervisor.checkpoint.overhead import OverheadMeter


@patch("time.monotonic")
def test_only_recent_costs_beyond_the_target_are_described(get_time):
    costs = SimpleNamespace(wait_ns=0, copy_ns=0, argument_bytes=0)
    get_time.return_value = 0
    meter = OverheadMeter(Mock(costs=costs), max_overhead=0.01)
    get_time.return_value = 10
    meter.record_pause(3, is_early=False)
    meter.record_pause(0.05, is_early=True)
    assert meter.describe_excess() is None
    costs.wait_ns, costs.copy_ns, costs.argument_bytes = 200_000_000, 500_000_000, 12 * 10**9
    assert meter.describe_excess() == (
        "it costs 7.0% of the time for large copies and early checkpoints, "
        "and 1,200 MB/s of snapshots of pinned memory"
    )
    get_time.return_value = 11
    meter.describe_excess()
    get_time.return_value = 22
    assert meter.describe_excess() is None
