import pytest

from concordia.settings import Settings
from concordia.supervisor.checkpoint.interval_policy import IntervalPolicy


def simulate_checkpoints(pauses, is_exceptional=False, **settings):
    """The last interval, and the share of the run that the pauses took."""
    policy, now = IntervalPolicy(Settings(**settings)), 0
    for pause in pauses:
        now += policy.interval + pause
        policy.record_attempt(pause)
        policy.record_commit(now, is_exceptional)
    return policy.interval, sum(pauses) / now


def test_the_interval_keeps_pauses_at_four_fifths_of_the_allowed_share():
    assert simulate_checkpoints([0.002] * 2)[0] == pytest.approx(0.25)
    assert simulate_checkpoints([0.1] * 2)[0] == pytest.approx(12.5)
    assert simulate_checkpoints([0.002] * 2, max_overhead=0.05)[0] == pytest.approx(0.05)


@pytest.mark.parametrize("pause", [0.005, 0.007, 0.01])
def test_visible_pauses_affect_under_one_token_in_a_hundred(pause):
    token = 1.3 * pause
    assert token / simulate_checkpoints([pause] * 3)[0] < 0.01


def test_one_long_pause_does_not_lengthen_the_interval():
    assert simulate_checkpoints([0.001, 0.001, 0.2])[0] == pytest.approx(0.125)
    assert simulate_checkpoints([0.001, 0.001, 3.0], is_exceptional=True)[0] == pytest.approx(0.125)


def test_long_pauses_that_the_median_hides_add_debt():
    assert simulate_checkpoints([0.002, 0.002, 0.2] * 200)[1] < 0.0102


def test_a_debt_is_bounded_and_decays_over_idle_time():
    policy = IntervalPolicy(Settings())
    policy.record_attempt(60)
    policy.record_commit(1)
    assert (policy.interval, policy.has_credit) == (pytest.approx(30), False)
    policy.decay_debt(32)
    assert (policy.interval, policy.has_credit) == (pytest.approx(0.125), True)


def test_checkpoints_that_save_loaded_weights_do_not_lengthen_the_interval():
    policy = IntervalPolicy(Settings())
    for now in range(1, 5):
        policy.record_attempt(0.5)
        policy.record_commit(now, is_load=True)
    assert (policy.interval, policy.has_credit) == (pytest.approx(0.125), True)


def test_attempts_that_did_not_commit_count():
    policy = IntervalPolicy(Settings())
    for now in (1, 2):
        policy.record_attempt(0.002, rescan_count=2)
        policy.record_attempt(0.002)
        policy.record_commit(now)
    assert policy.interval == pytest.approx(1.25 * 0.54)


def test_the_interval_has_a_minimum_and_can_be_fixed():
    assert simulate_checkpoints([1e-6] * 3)[0] == pytest.approx(0.02)
    assert simulate_checkpoints([1.0] * 3, interval=0.005)[0] == 0.005
