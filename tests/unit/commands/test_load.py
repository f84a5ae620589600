"""The load generator against scripted HTTP responses on loopback, and its statistics."""

import asyncio
import json
import math
import selectors
import socket
from itertools import islice
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from concordia.commands import load, load_statistics
from concordia.commands.load import Completion
from tests.support.events import create_events

BODY = {"model": "m", "prompt": [1], "max_tokens": 3, "ignore_eos": True}
DONE = b"data: [DONE]\n\n"


def encode_event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def encode_tokens(*token_ids, finish_reason=None):
    choice = {"text": "", "token_ids": token_ids, "finish_reason": finish_reason}
    return encode_event(choices=[choice])


def encode_usage(token_count):
    return encode_event(choices=[], usage={"completion_tokens": token_count})


def run_against(handler, bodies, client_count=1, should_stop=lambda: False, token_timeout=10):
    async def run_load():
        application = web.Application()
        application.router.add_post("/v1/completions", handler)
        async with LoopbackServer(application) as server:
            url = f"http://127.0.0.1:{server.port}"
            return await load.run_clients(
                url, client_count, iter(bodies), should_stop, token_timeout
            )

    return asyncio.run(run_load())


def create_handler(*steps, status=200):
    """A step is bytes to send, seconds to sleep, or None to break the connection."""

    async def handle_request(request):
        handle_request.requests.append((await request.json(), request.headers))
        response = web.StreamResponse(status=status)
        await response.prepare(request)
        for step in steps:
            if step is None:
                request.transport.close()
            elif isinstance(step, bytes):
                await response.write(step)
            else:
                await asyncio.sleep(step)
        return response

    handle_request.requests = []
    return handle_request


def test_tokens_are_recorded_across_split_and_merged_chunks(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    last = encode_tokens(8, 9, finish_reason="length").replace(b"\n", b"\r\n")
    handler = create_handler(
        b": comment\n\n" + encode_tokens(7) + last[:20], 0.05, last[20:] + encode_usage(3) + DONE
    )
    (completion,) = run_against(handler, [BODY])
    assert (completion.error, completion.token_ids, completion.body) == (None, [7, 8, 9], BODY)
    first, second, third = completion.token_times
    assert completion.start_time < first < second == third
    ((body, headers),) = handler.requests
    options = {"stream": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
    assert (body, headers["Authorization"]) == (BODY | options, "Bearer key")


def test_usage_gives_the_count_when_the_server_returns_no_token_ids():
    text = encode_event(choices=[{"text": "two words"}])
    (completion,) = run_against(create_handler(text, text, encode_usage(3), DONE), [BODY])
    assert (completion.error, completion.token_ids, len(completion.token_times)) == (None, [], 2)


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (create_handler(b"engine is dead", status=500), "HTTP 500: engine is dead"),
        (create_handler(encode_event(error={"message": "EngineDead"}), DONE), "EngineDead"),
        (create_handler(encode_tokens(1, finish_reason="abort"), DONE), "is 'abort'"),
        (create_handler(encode_tokens(1, finish_reason="error"), DONE), "is 'error'"),
        (create_handler(encode_tokens(1), 0.05, None), "connection failed"),
        (create_handler(encode_tokens(1, 2, 3), encode_usage(3)), "without [DONE] after 3"),
        (create_handler(encode_tokens(1, 2), encode_usage(3), DONE), "completion_tokens is 3"),
        (create_handler(encode_usage(3), DONE), "received 0 tokens"),
        (create_handler(encode_tokens(1, 2), encode_usage(2), DONE), "max_tokens is 3"),
        (create_handler(b"data: {\xff\n\n"), "malformed chunk"),
        (create_handler(b"data: [1]\n\n"), "malformed chunk"),
    ],
)
def test_a_server_failure_sets_error(handler, message):
    (completion,) = run_against(handler, [BODY])
    assert message in completion.error


def test_a_refused_connection_sets_error():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        (completion,) = asyncio.run(load.run_clients(url, 2, iter([BODY]), lambda: False))
    assert "connection failed" in completion.error


@pytest.fixture
def simulated_clock(monkeypatch):
    """Time passes only while the event loop is idle, and then jumps to its next timer."""
    clock = SimpleNamespace(seconds=0.0, time=lambda: clock.seconds)
    select = selectors.DefaultSelector.select

    def select_or_advance(selector, timeout):
        if not (events := select(selector, 0 if timeout == 0 else 0.02)):
            clock.seconds += timeout or 0
        return events

    monkeypatch.setattr(selectors.DefaultSelector, "select", select_or_advance)
    monkeypatch.setattr(asyncio.BaseEventLoop, "time", lambda _: clock.seconds)
    monkeypatch.setattr(load, "time", clock)


def test_the_timeout_is_between_tokens(simulated_clock):
    slow = create_handler(*[0.4, encode_tokens(1)] * 3, DONE)
    assert run_against(slow, [BODY], token_timeout=1)[0].error is None
    only_comments = create_handler(encode_tokens(1), *[0.1, b": ping\n\n"] * 10)
    (completion,) = run_against(only_comments, [BODY], token_timeout=0.5)
    assert completion.error == "no token for 0.5 s after 1 tokens"


def test_clients_run_concurrently_and_finish_their_requests_when_stopped():
    barrier, finished = asyncio.Barrier(150), []  # more than aiohttp's default connection limit

    async def handle_request(request):
        finished.append(await barrier.wait())
        return web.Response(body=encode_tokens(1, 2, 3) + DONE)

    bodies = [BODY | {"seed": index} for index in range(1000)]
    completions = run_against(handle_request, bodies, 150, lambda: bool(finished))
    assert [(each.body, each.error) for each in completions] == [(b, None) for b in bodies[:150]]


def test_bodies_depend_only_on_the_seed():
    first, same, other = (
        list(islice(load.generate_bodies("m", 50, 100, seed), 40)) for seed in (1, 1, 2)
    )
    assert first == same != other
    assert all(len(body["prompt"]) == 50 and max(body["prompt"]) < 1000 for body in first)
    lengths = {body["max_tokens"] for body in first}
    assert len(lengths) > 10
    assert lengths <= set(range(75, 126))
    assert next(load.generate_bodies("m", 1, 1))["max_tokens"] == 1


COMPLETIONS = [Completion({}, 0, [1, 2, 2, 7]), Completion({}, 0, [3, 6]), Completion({}, 0)]


def test_token_rate_and_gaps():
    assert load_statistics.compute_token_rate(COMPLETIONS, 2, 6) == 3 / 4
    assert load_statistics.compute_token_rate(COMPLETIONS, 2, 2) == 0
    gaps = load_statistics.compute_token_gaps(COMPLETIONS)
    assert gaps == [0, 1, 3, 5]
    assert load_statistics.compute_token_gaps(COMPLETIONS, 3, 7) == [3]
    percentiles = [load_statistics.compute_percentile(gaps, each) for each in (0, 50, 99, 100)]
    assert percentiles == [0, 1, 5, 5]
    assert math.isnan(load_statistics.compute_percentile([], 50))


def test_a_stall_ends_at_the_first_token_after_the_same_process_recovers():
    events = create_events(
        (2.5, "fault", 1),
        (2.6, "fault", 2),
        (2.7, "refused", 2),
        (2.8, "recovered", 3),
        (4, "recovered", 1),
        (8, "fault", 1),
        (9, "recovered", 1),
    )
    assert load_statistics.compute_stalls(COMPLETIONS, events) == [3.5, None, None]
