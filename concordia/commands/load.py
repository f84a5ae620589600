"""Streaming load for an OpenAI-compatible server. `load_statistics` analyses the result."""

import asyncio
import json
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

TOKEN_TIMEOUT = 120.0  # seconds; the first token also waits for the server's queue

_PROMPT_TOKEN_IDS = range(10, 1000)  # in every vocabulary, and above the usual BOS, EOS and PAD
_OUTPUT_LENGTH_SPREAD = 0.25
_TIMEOUT_SLACK = 0.05  # the timer is moved once per this share of the timeout, not once per token
_ERROR_BACKOFF = 0.1  # seconds; without it, clients of a dead server would spin
_MAX_EXCERPT_LENGTH = 300

Body = dict[str, Any]


@dataclass
class Completion:
    """One request and what was streamed for it. Times are from `time.time()`."""

    body: Body
    start_time: float
    token_times: list[float] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # empty if the server returns none
    logprobs: list[float | None] = field(default_factory=list)  # if the request asks for them
    error: str | None = None  # can hold the server's text: escape it before printing


class _ResponseError(Exception):
    """The response reports a failure, or is incomplete."""


def _format_excerpt(data: bytes) -> str:
    return data[:_MAX_EXCERPT_LENGTH].decode(errors="replace").strip()


class _StreamParser:
    """Records the server-sent events of one response in a `Completion`."""

    def __init__(self, completion: Completion) -> None:
        self.is_done = False
        self._completion = completion
        self._partial_line = b""
        self._usage_token_count: int | None = None

    def parse_data(self, data: bytes, arrival_time: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            payload = line[5:].strip()
            if payload == b"[DONE]":
                self.is_done = True
                return
            try:
                self._parse_chunk(payload, arrival_time)
            except (ValueError, TypeError, AttributeError, LookupError):
                raise _ResponseError(f"malformed chunk: {_format_excerpt(payload)}") from None

    def _parse_chunk(self, payload: bytes, arrival_time: float) -> None:
        chunk = json.loads(payload.decode())
        if chunk.get("error") or chunk.get("object") == "error":
            raise _ResponseError(f"error in the stream: {_format_excerpt(payload)}")
        if usage := chunk.get("usage"):
            self._usage_token_count = usage.get("completion_tokens")
        if not (choices := chunk.get("choices")):
            return
        choice = choices[0]
        if (token_ids := choice.get("token_ids")) is not None:
            self._completion.token_ids += token_ids
            self._completion.token_times += [arrival_time] * len(token_ids)
        elif choice.get("text"):
            self._completion.token_times.append(arrival_time)
        if logprobs := choice.get("logprobs"):
            self._completion.logprobs += logprobs["token_logprobs"]
        if (finish_reason := choice.get("finish_reason")) in ("error", "abort"):
            raise _ResponseError(f"finish_reason is {finish_reason!r}")

    def check_complete(self) -> None:
        """Raise `_ResponseError` unless the stream ended in order and with all its tokens."""
        body, token_count = self._completion.body, len(self._completion.token_times)
        if not self.is_done:
            raise _ResponseError(f"the stream ended without [DONE] after {token_count} tokens")
        if self._usage_token_count is not None:
            if token_count and not self._completion.token_ids:
                # Without token_ids, the number of tokens in a chunk is unknown.
                token_count = self._usage_token_count
            elif token_count != self._usage_token_count:
                raise _ResponseError(
                    f"received {token_count} tokens, but usage.completion_tokens is "
                    f"{self._usage_token_count}"
                )
        if body.get("ignore_eos") and body.get("max_tokens") not in (None, token_count):
            raise _ResponseError(
                f"received {token_count} tokens, but max_tokens is {body['max_tokens']} "
                "and ignore_eos is set"
            )


def create_session() -> aiohttp.ClientSession:
    """A session with no connection limit or total timeout. It sends the API key, if one is set."""
    api_key = os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY")
    return aiohttp.ClientSession(
        # Reusing a connection races with the server's keep-alive timeout, and fails a request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else None,
    )


async def _read_stream(
    session: aiohttp.ClientSession, url: str, completion: Completion, token_timeout: float
) -> None:
    body = {"return_token_ids": True} | completion.body | {"stream": True}
    body["stream_options"] = {"include_usage": True}
    parser, token_times = _StreamParser(completion), completion.token_times
    slack, timer_time = token_timeout * _TIMEOUT_SLACK, completion.start_time
    async with (
        asyncio.timeout(token_timeout + slack) as timer,
        session.post(f"{url}/v1/completions", json=body, allow_redirects=False) as response,
    ):
        if response.status != 200:
            raise _ResponseError(
                f"HTTP {response.status}: {_format_excerpt(await response.read())}"
            )
        while not parser.is_done and (data := await response.content.readany()):
            parser.parse_data(data, time.time())
            if token_times and token_times[-1] > timer_time + slack:
                timer_time = token_times[-1]
                timer.reschedule(asyncio.get_running_loop().time() + token_timeout + slack)
    parser.check_complete()


async def stream_completion(
    session: aiohttp.ClientSession, url: str, body: Body, token_timeout: float = TOKEN_TIMEOUT
) -> Completion:
    """POST `body` to `url`/v1/completions. A failure of the server sets `error`, and never raises.

    `body` must ask for one choice. If the server returns no `token_ids`, each chunk that has text
    gives one entry of `token_times`.
    """
    completion = Completion(body, time.time())
    try:
        await _read_stream(session, url, completion, token_timeout)
    except _ResponseError as error:
        completion.error = str(error)
    except (aiohttp.ClientError, OSError) as error:
        reason = (
            f"no token for {token_timeout:g} s"
            if isinstance(error, TimeoutError)
            else f"connection failed ({type(error).__name__}: {error})"
        )
        completion.error = f"{reason} after {len(completion.token_times)} tokens"
    return completion


async def run_clients(
    url: str,
    client_count: int,
    bodies: Iterator[Body],
    should_stop: Callable[[], bool],
    token_timeout: float = TOKEN_TIMEOUT,
) -> list[Completion]:
    """Run closed-loop clients until `bodies` ends or `should_stop()`, and finish their requests.

    The result is in the order of `bodies`.
    """
    completions: dict[int, Completion] = {}
    indexed_bodies = enumerate(bodies)

    async def run_client(session: aiohttp.ClientSession) -> None:
        while not should_stop() and (indexed_body := next(indexed_bodies, None)):
            index, body = indexed_body
            completions[index] = await stream_completion(session, url, body, token_timeout)
            if completions[index].error:
                await asyncio.sleep(_ERROR_BACKOFF)

    async with create_session() as session, asyncio.TaskGroup() as tasks:
        for _ in range(client_count):
            tasks.create_task(run_client(session))
    return [completions[index] for index in range(len(completions))]


def generate_bodies(
    model: str, prompt_token_count: int, output_token_count: int, seed: int = 0
) -> Iterator[Body]:
    """Endless greedy requests with random prompts.

    `max_tokens` is within 25% of `output_token_count`, so that clients do not finish in lockstep.
    """
    generator = random.Random(seed)
    spread = int(output_token_count * _OUTPUT_LENGTH_SPREAD)
    while True:
        yield {
            "model": model,
            "prompt": generator.choices(_PROMPT_TOKEN_IDS, k=prompt_token_count),
            "max_tokens": output_token_count + generator.randint(-spread, spread),
            "ignore_eos": True,
            "temperature": 0,
        }
