import pytest

from concordia.supervisor.state_times import MAX_REASON_COUNT, StateTimes


def test_seconds_accumulate_by_state_and_reason():
    times = StateTimes("protected", "", 10)
    for state, reason, now in ("gap", "a", 11), ("gap", "b", 13), ("protected", "", 17):
        times.record_change(state, reason, now)
    assert times.get_seconds(20) == {"protected": {"": 4}, "gap": {"a": 2, "b": 4}}
    times.record_change("gap", "a", 21)
    assert times.get_seconds(22) == {"protected": {"": 5}, "gap": {"a": 3, "b": 4}}


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("the log is full: raise CONCORDIA_LOG_BUDGET", "the log is full"),
        ("its variables cannot be saved, such as secret", "its variables cannot be saved"),
        ("there were more than 30 faults (in a minute)", "there were more than N faults"),
        ("the program calls cuMemcpy3DPeer", "the program calls cuMemcpy3DPeer"),
    ],
)
def test_a_reason_loses_its_details(reason, expected):
    assert StateTimes("gap", reason, 0).get_seconds(1) == {"gap": {expected: 1}}


def test_the_number_of_reasons_is_bounded():
    times = StateTimes("protected", "", 0)
    for index in range(100):
        times.record_change("gap", f"reason{index}", index)
    seconds = times.get_seconds(100)["gap"]
    assert (len(seconds), seconds["other"]) == (MAX_REASON_COUNT + 1, 100 - MAX_REASON_COUNT)
