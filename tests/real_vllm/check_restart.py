"""Engine restart, with vLLM's AsyncLLM and real EngineCore processes on a fake executor."""

import asyncio
import json
import os
import signal
import socket
import threading
import uuid
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from concordia_vllm.restart import install_restart_hooks, launcher
from concordia_vllm.restart.engine_spare import EngineSpawner, get_context
from concordia_vllm.restart.errors import RestartRefusedError
from concordia_vllm.restart.ledger import PROBE_TOKEN_COUNT, RequestLedger
from concordia_vllm.restart.sessions import SessionTracker
from vllm import SamplingParams
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from . import chat, spare_targets
from .engine import create_config
from .model import generate_tokens
from .server_executor import (
    HANG_FILE,
    HOLD_FILE,
    HOLD_POSITION,
    SEGFAULT_TOKEN,
    SETTINGS,
    ServerExecutor,
)

TOKEN_COUNT = 80


@pytest.fixture(scope="module")
def control_socket():
    """Yields the list of events that the adapter reports to a fake supervisor."""
    events, name = [], f"concordia-test-{uuid.uuid4().hex}"

    def serve_requests():
        while True:
            with listener.accept()[0] as connection, connection.makefile("rb") as stream:
                request = json.loads(stream.readline())
                if request["request"] == "report":
                    events.append({"event": request["event"], **request["fields"]})
                else:
                    connection.sendall(b'{"processes": []}\n')

    listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX)
    threading.Thread(target=serve_requests, daemon=True).start()
    os.environ["CONCORDIA_CONTROL"] = name
    install_restart_hooks()
    return events


class Server:
    def __init__(self, events):
        events.clear()
        self.events, self.config = events, create_config(SETTINGS)
        self.llm = AsyncLLM(self.config, ServerExecutor, log_stats=False)
        self.tokens = defaultdict(list)
        self.hold_path = Path(self.config.model_config.model, HOLD_FILE)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self.llm.shutdown()
        await wait_until(lambda: not self.list_vllm_children())

    def list_vllm_children(self):
        children = []
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):  # it may exit at any time
                is_tracker = "resource_tracker" in " ".join(child.cmdline())
                if not (is_tracker or child.status() == psutil.STATUS_ZOMBIE):
                    children.append(child)
        return children

    def list_events(self, name):
        return [each for each in self.events if each["event"] == name]

    def kill_engine(self, signal_number=signal.SIGKILL):
        os.kill(self.llm.engine_core.resources.engine_manager.processes[0].pid, signal_number)
        self.hold_path.unlink()

    async def generate_tokens(self, request_id, prompt, lora_request=None):
        """Returns the finish reason."""
        parameters = SamplingParams(
            max_tokens=TOKEN_COUNT, min_tokens=0, output_kind=RequestOutputKind.DELTA
        )
        async for output in self.llm.generate(
            {"prompt_token_ids": prompt}, parameters, request_id, lora_request=lora_request
        ):
            self.tokens[request_id] += output.outputs[0].token_ids
        return output.outputs[0].finish_reason

    async def run_client(self, index):
        prompt = [index] * 5
        assert await self.generate_tokens(str(index), prompt) == "length"
        assert self.tokens[str(index)] == generate_tokens(prompt, TOKEN_COUNT, (None,), False)

    def start_clients(self, indexes):
        return asyncio.gather(*map(self.run_client, indexes))

    async def start_held_clients(self, *groups):
        """Returns a future for each group of indexes. None finishes before `kill_engine`.

        Requests arrive in any order, and those that exceed the batch size get no token yet.
        """
        self.tokens.clear()
        self.hold_path.touch()
        futures = [self.start_clients(indexes) for indexes in groups]
        entries = self.llm.engine_core._ledger.entries
        await wait_until(lambda: len(entries) == sum(map(len, groups)))
        await wait_until(
            lambda: any(each[PROBE_TOKEN_COUNT + 4 :] for each in self.tokens.values())
        )
        return futures


async def wait_until(predicate):
    async with asyncio.timeout(300):
        while not predicate():
            await asyncio.sleep(0.005)


def test_requests_continue_across_kills_and_a_poison_request(control_socket, tmp_path):
    async def run_scenario():
        async with Server(control_socket) as server:
            llm = server.llm
            for lora_id in range(1, 5):
                (tmp_path / str(lora_id)).mkdir()
                await llm.add_lora(LoRARequest(str(lora_id), lora_id, str(tmp_path / str(lora_id))))
            await llm.remove_lora(1)
            (tmp_path / "3").rmdir()
            (tmp_path / "4/adapter_model.safetensors").touch()

            clients, aborted = await server.start_held_clients(range(8), [8])
            server.kill_engine()
            await wait_until(lambda: server.list_events("server_engine_died"))
            assert not llm.errored
            aborted.cancel()
            late_clients = server.start_clients([9, 10])
            assert list(await llm.list_loras()) == [2]
            await asyncio.gather(clients, late_clients)
            (death,) = server.list_events("server_engine_died")
            assert (death["exit_code"], death["request_count"]) == (-9, 9)
            llm.input_processor.lora_config = LoRAConfig()
            changed_lora = LoRARequest("4", 4, str(tmp_path / "4"))
            assert await server.generate_tokens("changed", [1], changed_lora) == "error"

            server.tokens.clear()
            poison_prompt = [SEGFAULT_TOKEN] * 5
            poison = asyncio.ensure_future(server.generate_tokens("poison", poison_prompt))
            await server.start_clients(range(4))
            assert await poison == "error"
            assert await server.generate_tokens("resent", poison_prompt) == "error"
            await wait_until(lambda: server.list_events("quarantined"))
            (isolation,) = server.list_events("isolated")
            assert isolation["request_id"].startswith("poison")
            assert len(server.list_events("server_engine_restarted")) == 4
            assert not llm.engine_core._ledger.entries

            # The new engine would not have the weights that this call may have loaded.
            await llm.collective_rpc("load_weights")
            (clients,) = await server.start_held_clients([0])
            server.kill_engine()
            with pytest.raises(EngineDeadError):
                await clients
            assert llm.errored
            await wait_until(lambda: server.list_events("server_engine_lost"))
            assert "collective_rpc" in server.list_events("server_engine_lost")[0]["reason"]

    asyncio.run(run_scenario())


def test_sigterm_and_a_hung_start_are_survived_but_not_new_model_files(control_socket, monkeypatch):
    monkeypatch.setattr(launcher, "MIN_START_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(launcher, "START_TIMEOUT_FACTOR", 2)

    async def run_scenario():
        async with Server(control_socket) as server:
            hang_path = Path(server.config.model_config.model, HANG_FILE)
            hang_path.touch()
            (clients,) = await server.start_held_clients(range(3))
            server.kill_engine(signal.SIGTERM)
            await wait_until(lambda: not hang_path.exists())
            monkeypatch.undo()  # the start that has hung keeps its short timeout
            await clients

            (clients,) = await server.start_held_clients([0])
            Path(server.config.model_config.model, "model.safetensors").touch()
            server.kill_engine()
            with pytest.raises(EngineDeadError):
                await clients
            await wait_until(lambda: server.list_events("server_engine_lost"))
            assert "files have changed" in server.list_events("server_engine_lost")[0]["reason"]

    asyncio.run(run_scenario())


def test_restart_is_allowed_once_the_engine_is_awake(control_socket):
    async def run_scenario():
        async with Server(control_socket) as server:
            llm, calls = server.llm, server.llm.engine_core._calls
            await llm.sleep(1)
            for tags in (["weights"], ["weights", "kv_cache"]):  # vLLM ignores the second call
                await llm.wake_up(tags)
                with pytest.raises(RestartRefusedError, match="asleep"):
                    calls.check_restart()
            await llm.wake_up(["kv_cache"])
            calls.check_restart()

            for pause, resume in (
                (llm.sleep, llm.wake_up),
                (llm.pause_generation, llm.resume_generation),
            ):
                await pause()
                assert calls.is_paused
                await resume()
                calls.check_restart()

            await llm.pause_generation()
            await llm.sleep(0)
            await llm.wake_up(["scheduling"])
            (clients,) = await server.start_held_clients([0])
            server.kill_engine()
            await clients

    asyncio.run(run_scenario())


async def check_stop_string(llm, has_started):
    prompt, tokenizer = [1] * 5, llm.renderer.tokenizer
    expected = generate_tokens(prompt, TOKEN_COUNT, (None,), False)
    # The first engine cannot generate the last tokens of the stop string.
    start, end = HOLD_POSITION - 20, HOLD_POSITION + 5
    stop = tokenizer.decode(expected[start:end])
    parameters = SamplingParams(
        max_tokens=TOKEN_COUNT, stop=stop, output_kind=RequestOutputKind.DELTA
    )
    text, token_ids = "", []
    async for output in llm.generate({"prompt_token_ids": prompt}, parameters, "a"):
        (completion,) = output.outputs
        text += completion.text
        token_ids += completion.token_ids
        if len(token_ids) > start + 1:
            has_started.set()
    assert (completion.finish_reason, completion.stop_reason) == ("stop", stop)
    assert (text, token_ids) == (tokenizer.decode(expected[:start]), expected[:end])


async def check_tool_call(llm, has_started):
    """The first engine cannot finish the arguments, which are longer than HOLD_POSITION."""
    calls = []
    async for choice in chat.stream_tool_call(llm):
        calls += choice["delta"].get("tool_calls", [])
        if sum(bool(each["function"].get("arguments")) for each in calls) > 1:
            has_started.set()
    assert choice["finish_reason"] == "tool_calls"
    assert {each["index"] for each in calls} == {0}
    assert [each["function"]["name"] for each in calls if each.get("id")] == [chat.TOOL_NAME]
    assert "".join(each["function"].get("arguments", "") for each in calls) == chat.ARGUMENTS


def test_a_stop_string_and_a_streamed_tool_call_span_a_restart(control_socket):
    """They share a server, which is slow to start."""

    async def run_scenario():
        async with Server(control_socket) as server, asyncio.TaskGroup() as tasks:
            llm = server.llm
            llm.renderer.tokenizer = llm.output_processor.tokenizer = chat.create_tokenizer()
            server.hold_path.touch()
            checks = {check_tool_call: asyncio.Event(), check_stop_string: asyncio.Event()}
            for check, has_started in checks.items():
                tasks.create_task(check(llm, has_started))
            await wait_until(lambda: all(each.is_set() for each in checks.values()))
            server.kill_engine()
            await wait_until(lambda: server.list_events("server_engine_restarted"))
            await wait_until(lambda: not llm.engine_core._ledger.entries)
            assert server.list_events("server_engine_died")[0]["request_count"] == 2

    asyncio.run(run_scenario())


def test_a_spare_worker_is_used_only_if_it_has_the_requested_environment(monkeypatch):
    spawner = EngineSpawner()
    for index, (threads, is_spare) in enumerate([("1", False), ("2", False), ("2", True)]):
        monkeypatch.setenv("SERVER_VARIABLE", str(index))  # each spare engine inherits another
        with spawner.replace_context():
            context = get_context(None)
        reader, writer = context.Pipe(duplex=False)
        arguments = {"executor": spare_targets.Executor(), "thread_count": threads}
        engine = context.Process(
            target=spare_targets.run_engine,
            name="Engine",
            kwargs=arguments | {"connection": writer},
        )
        engine.start()
        writer.close()
        assert reader.recv() == ("Worker-0", threads, is_spare)
        spawner.prepare_spare("json")
        engine.join()
    spawner.kill_spare()


def test_restart_is_refused_until_a_streaming_input_session_has_ended():
    state = SessionTracker()
    chunk, end = (SimpleNamespace(request_id="session", resumable=each) for each in (True, False))
    finish = partial(state.record_outputs, [EngineCoreOutput("session", [], finish_reason=0)])
    for change in (
        *(partial(state.record_input, chunk), finish),
        *(partial(state.record_input, each) for each in (chunk, end)),
    ):
        change()
        with pytest.raises(RestartRefusedError, match="session"):
            state.check_restart()
    finish()
    state.check_restart()


def test_a_token_from_a_prefill_is_no_progress():
    ledger, token = RequestLedger(), [EngineCoreOutput("a", [1])]
    ledger.add_request(SimpleNamespace(request_id="a"), is_submitted=True)
    for _ in range(2 * PROBE_TOKEN_COUNT):
        ledger.record_death(is_external=False)
        ledger.entries["a"].is_submitted = True
        assert not ledger.record_outputs(token)
    assert ledger.record_outputs(token * (PROBE_TOKEN_COUNT - 1))
