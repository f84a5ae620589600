"""An engine on a lost GPU fails every request, concurrently with the shim's report of the fault."""

from unittest.mock import MagicMock, Mock

import pytest

from concordia.engine.client import EngineError
from concordia.settings import Settings
from concordia.supervisor.checkpoint.barriers import BarrierScheduler
from concordia.supervisor.process.dispatcher import Dispatcher
from concordia.supervisor.process.inbox import Inbox
from interpose.protocol import Kind, Message
from nccl_shim.messages import RankKind, RankMessage


@pytest.mark.parametrize("has_fault", [False, True])
def test_a_failed_checkpoint_request_ends_protection_unless_a_fault_is_queued(has_fault):
    context = Mock(inbox=Inbox(), rank=None)
    scheduler = context.active_protection.scheduler
    scheduler.get_time_until_due.return_value, scheduler.needs_precopy = 0, False

    def request_barrier():
        if has_fault:
            context.inbox.post(Message(kind=Kind.FAULT))
        context.inbox.post("end")
        raise EngineError("the GPU is lost")

    scheduler.request_barrier = request_barrier
    Dispatcher(context, Mock(is_recovering=False)).run()
    context.shim.abort.assert_not_called()
    assert context.shim.disable_protection.called != has_fault
    assert not context.inbox.has_pending_fault


def test_a_rank_whose_commit_raises_is_behind_its_peers():
    shim, log = MagicMock(), Mock(full_at=0)
    scheduler = BarrierScheduler(shim, Mock(), Settings(), log, MagicMock())
    scheduler.handle_rank_message(RankMessage(RankKind.INSERT_ROUND_BARRIER, round_id=1))
    scheduler.handle_inserted(1)
    log.commit.side_effect = EngineError("the GPU is lost")
    with pytest.raises(EngineError):
        scheduler.handle_rank_message(
            RankMessage(RankKind.END_ROUND, round_id=1, should_commit=True)
        )
    assert scheduler.is_behind_peers
