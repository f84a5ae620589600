"""The coordinator's assignment of spare GPUs."""

from hypothesis import given
from hypothesis import strategies as st

from nccl_shim.coordinator import Coordinator
from nccl_shim.messages import RankKind, RankMessage
from tests.support.toolkit import seeded

SPARE, OTHER_SPARE = b"s" * 16, b"t" * 16


def get_gpu(rank):
    return bytes([rank]) * 16


def join_job(coordinator, ranks, comm_key=7):
    for index, rank in enumerate(ranks):
        joined = RankMessage(
            RankKind.JOINED, comm_key, rank=index, size=len(ranks), gpu_uuid=get_gpu(rank)
        )
        commands = coordinator.handle_message(rank, joined, 0)
        assert {command.kind for _, command in commands} <= {RankKind.ALL_JOINED}
    return coordinator


def create_request(gpu_uuid=SPARE, has_gpu_failed=True):
    return RankMessage(RankKind.SPARE_REQUESTED, gpu_uuid=gpu_uuid, has_gpu_failed=has_gpu_failed)


def collect_decisions(coordinator, rank, message):
    commands = coordinator.handle_message(rank, message, 0)
    return {each: reply.is_granted for each, reply in commands if hasattr(reply, "is_granted")}


@seeded()
@given(st.lists(st.sampled_from([None, False, True]), min_size=1, max_size=5), st.randoms())
def test_the_decision_does_not_depend_on_the_order_of_messages(failures, generator):
    """`failures` has each rank's `has_gpu_failed`, or None if it sends no request."""
    ranks = list(range(len(failures)))
    coordinator, decisions = join_job(Coordinator(), ranks), {}
    for rank in generator.sample(ranks, len(ranks)):
        assert not decisions
        message = RankMessage(RankKind.FENCED)
        if failures[rank] is not None:
            message = create_request(has_gpu_failed=failures[rank])
        decisions = collect_decisions(coordinator, rank, message)
    requesters = [rank for rank in ranks if failures[rank] is not None]
    expected = requesters if len(requesters) == 1 else [r for r in ranks if failures[r]][:1]
    assert decisions == {rank: rank in expected for rank in requesters}


def test_each_node_has_its_own_spare():
    coordinator = join_job(Coordinator(), [0, 1])
    collect_decisions(coordinator, 0, create_request(SPARE, has_gpu_failed=False))
    request = create_request(OTHER_SPARE, has_gpu_failed=False)
    assert collect_decisions(coordinator, 1, request) == {0: True, 1: True}


def test_a_request_after_a_failed_attempt_is_answered_at_once():
    coordinator = join_job(Coordinator(), [0, 1])
    for rank in (0, 1):
        collect_decisions(coordinator, rank, RankMessage(RankKind.FENCED))
    assert collect_decisions(coordinator, 1, create_request()) == {1: True}
    assert collect_decisions(coordinator, 0, create_request()) == {0: False}


def test_a_gpu_of_another_jobs_rank_is_granted_only_after_that_rank_exits():
    coordinator = join_job(join_job(Coordinator(), [0]), [1], comm_key=8)
    assert collect_decisions(coordinator, 0, create_request(get_gpu(1))) == {0: False}
    collect_decisions(coordinator, 1, RankMessage(RankKind.EXITED))
    assert collect_decisions(coordinator, 0, create_request(get_gpu(1))) == {0: True}
