import pytest

from concordia.supervisor.checkpoint.gap_policy import GapPolicy


def exhaust_credit(policy, attempt_seconds):
    attempt_count = 0
    while policy.has_credit:
        policy.record_attempt(attempt_seconds)
        attempt_count += 1
    return attempt_count


def test_a_hole_is_closed_at_once_and_another_gap_after_a_quiet_period():
    policy = GapPolicy()
    assert policy.get_due_time(7, has_hole=True, checkpoint_cost=0.002) == 7
    assert policy.get_due_time(7, has_hole=False, checkpoint_cost=0.002) == pytest.approx(7.05)
    exhaust_credit(policy, 0.01)
    assert policy.get_due_time(7, has_hole=True, checkpoint_cost=0.002) == pytest.approx(7.05)


def test_only_protected_time_earns_credit_and_it_is_bounded():
    policy = GapPolicy()
    assert exhaust_credit(policy, 1 / 64) == 128
    policy.record_protected_time(0)
    assert not policy.has_credit
    policy.record_protected_time(10)
    assert exhaust_credit(policy, 1 / 64) == 26
    policy.record_protected_time(1e6)
    assert exhaust_credit(policy, 1 / 64) == 128


def test_one_long_attempt_does_not_exhaust_the_credit():
    assert exhaust_credit(GapPolicy(), 30) == 8
