"""The order of trials, with more requests than tests/real_vllm runs in one batch."""

import pytest
from concordia_retry import supervisor
from concordia_retry.isolation import MAX_TRIAL_COUNT, Isolation, Progress

POSITIONS = range(1000, 1001)


@pytest.fixture(autouse=True)
def discard_events(monkeypatch):
    monkeypatch.setattr(supervisor, "report_event", lambda *_, **__: None)


def create_streams(count):
    return {str(index): Progress(POSITIONS.start, index + 1) for index in range(count)}


def record_fault(isolation, requests, request_ids):
    output_counts = {key: each.output_count for key, each in requests.items()}
    assert not isolation.record_fault(
        dict.fromkeys(request_ids, POSITIONS), "decode", output_counts
    )


def create_isolation(requests):
    """All `requests` are suspects, and the standby is pending."""
    isolation = Isolation(lambda: True)
    for _ in range(2):
        record_fault(isolation, requests, requests)
    return isolation


@pytest.mark.parametrize("count", [2, MAX_TRIAL_COUNT, MAX_TRIAL_COUNT + 1, 500])
def test_streams_are_cleared_in_groups_with_the_most_output_first(count):
    requests = create_streams(count)
    isolation, suspect_ids, groups = create_isolation(requests), set(requests), []
    while suspect_ids:
        group = suspect_ids - isolation.plan_step(requests).held_ids
        assert group
        groups.append(sorted(map(int, group), reverse=True))
        suspect_ids -= group
        for each in group:
            requests[each] = requests[each]._replace(accepted_count=POSITIONS.start + 2)
    assert len(groups) == min(count, MAX_TRIAL_COUNT)
    assert [index for group in groups for index in group] == list(reversed(range(count)))


def test_failed_trial_resumes_the_other_streams_and_its_probe_waits():
    requests = create_streams(3)
    isolation = create_isolation(requests)
    assert isolation.plan_step(requests).held_ids == {"0", "1"}
    record_fault(isolation, requests, ["2"])
    assert isolation.plan_step(requests) == (None, {"2"}, [])


def test_new_request_is_held_during_a_trial():
    requests = create_streams(2)
    isolation = create_isolation(requests)
    assert isolation.plan_step(requests | {"new": Progress(0, 0)}).held_ids == {"0", "new"}


def test_last_request_is_isolated_while_an_earlier_error_waits_for_the_standby(monkeypatch):
    monkeypatch.setattr("concordia_retry.isolation.PROBE_DELAY_SECONDS", 0)
    requests = create_streams(2)
    isolation, output_counts = Isolation(lambda: True), dict.fromkeys(requests, 1)

    def fail_probe(request_id):
        assert isolation.plan_step(requests).probe_id == request_id
        return isolation.record_fault({request_id: POSITIONS}, "decode", output_counts)

    for request_id in "0", "0", "1", "1":
        record_fault(isolation, requests, [request_id])
    assert not fail_probe("0")
    isolation.count_accepted_step("decode")
    assert fail_probe("0") == "0"
    assert not fail_probe("1")
    assert fail_probe("1") == "1"
