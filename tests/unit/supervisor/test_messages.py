"""The supervisor's messages: invalid ones, and those of a peer that has exited."""

import socket

import pytest

from concordia.engine.messages import InvalidRequestError, decode_request
from interpose.protocol import Kind, receive_message, send_message
from nccl_shim.messages import RankKind, RankMessage


@pytest.mark.parametrize("data", [b'["Unknown", {}]', b'["Commit", {"size": 1}]', b"{"])
def test_an_invalid_engine_request_is_rejected(data):
    with pytest.raises(InvalidRequestError):
        decode_request(data)


def test_a_field_of_another_kind_is_rejected():
    with pytest.raises(AttributeError, match="barrier_id"):
        send_message(None, Kind.INJECT, barrier_id=1)
    with pytest.raises(TypeError, match="round_id"):
        RankMessage(RankKind.JOINED, round_id=1)


def test_the_last_message_arrives_although_its_sender_left_a_reply_unread():
    supervisor, shim = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with supervisor:
        with shim:
            send_message(supervisor, Kind.REPLY)
            send_message(shim, Kind.EXITING)
        assert receive_message(supervisor).kind == Kind.EXITING
        assert receive_message(supervisor) is None
