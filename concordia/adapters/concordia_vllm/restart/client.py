"""The engine client that AsyncLLM gets. It replaces vLLM's own client when the engine dies."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from concordia_retry import supervisor
from concordia_retry.errors import describe_error
from concordia_retry.wrapping import wrap_method
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.exceptions import EngineDeadError

from ..quarantine import Quarantine
from .errors import RestartRefusedError
from .launcher import EngineLauncher, is_external_signal
from .ledger import RequestLedger
from .lora import LoraRegistry
from .resume import RESUME_METHOD
from .sessions import SessionTracker
from .utility_calls import WAKE_CALLS, CallTracker

MAX_CONSECUTIVE_DEATHS = 8
_HEALTHY_SECONDS = 60.0  # an engine that lives this long resets that count
_SHUTDOWN_GRACE_SECONDS = 1.0  # a signal to the process group reaches the engine first
_DEATH_POLL_INTERVAL_SECONDS = 0.05
_MAX_REPORTED_REQUESTS = 256


class _Resources:
    """vLLM's BackgroundResources, except that an engine that will be restarted is not dead."""

    def __init__(self, resources: Any, engine_dead: bool) -> None:
        self._resources, self.engine_dead = resources, engine_dead

    def __getattr__(self, name: str) -> Any:
        return getattr(self._resources, name)


class RestartingClient:
    """AsyncLLM's output handler drives the restart, inside `get_output_async`."""

    def __init__(self, launcher: EngineLauncher) -> None:
        self._launcher = launcher
        self._ledger, self._quarantine = RequestLedger(), Quarantine()
        self._calls, self._loras, self._sessions = CallTracker(), LoraRegistry(), SessionTracker()
        self._is_closed = self._is_restarting = self._has_isolated = False
        self._death_count = 0
        self._failed_ids: set[str] = set()  # whose errors have not been returned yet
        self._set_client(launcher.start_first_engine())
        launcher.prepare_spare()

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._client, name)
        return partial(self._call_method, name) if name.endswith("_async") else attribute

    @property
    def resources(self) -> _Resources:
        return _Resources(self._client.resources, self._is_closed)

    def shutdown(self, timeout: float | None = None) -> None:
        self._is_closed = True
        self._launcher.close(self._is_restarting)
        self._client.shutdown(timeout=timeout)

    async def add_request_async(self, request: Any) -> None:
        if self._is_closed:
            raise EngineDeadError
        if self._quarantine.has_request(request):
            supervisor.report_event("quarantined", request_id=request.request_id)
            self._fail_request(request.request_id)
            return
        if self._loras.has_lost_adapter(request):
            self._fail_request(request.request_id)
            return
        if self._sessions.is_session_input(request):
            self._sessions.record_input(request)
            await self._call_method("add_request_async", request)
            return
        is_submitted = self._is_engine_ready() and not self._ledger.is_holding
        self._ledger.add_request(request, is_submitted)
        if is_submitted:
            await self._send_request(request)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._ledger.remove_request(request_id)
            self._sessions.remove_session(request_id)
        if self._is_engine_ready():
            await self._client.abort_requests_async(request_ids)
            if self._ledger.is_holding:  # a suspect may be gone
                self._client.outputs_queue.put_nowait(EngineCoreOutputs())

    async def get_output_async(self) -> Any:
        while True:
            try:
                if self._ledger.is_holding:
                    await self._submit_requests()
                outputs = await self._client.get_output_async()
            except Exception:
                if self._is_closed or not self._client.resources.engine_dead:
                    raise
                await self._restart_engine()
                continue
            self._launcher.prepare_spare()  # not sooner, or it would delay the first prefill
            if not (self._is_closed or self._calls.is_paused):
                outputs.outputs = self._ledger.remove_aborts(outputs.outputs)
            if self._ledger.record_outputs(outputs.outputs) and self._has_isolated:
                self._has_isolated, self._death_count = False, 0
            self._sessions.record_outputs(outputs.outputs)
            self._failed_ids.difference_update(each.request_id for each in outputs.outputs)
            return outputs

    def _set_client(self, client: Any) -> None:
        self._client, self._start_time = client, time.monotonic()
        wrap_method(client, "_call_utility_async", self._call_utility)

    def _is_engine_ready(self) -> bool:
        return not (self._is_restarting or self._client.resources.engine_dead)

    async def _call_method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Waits for a restart, and repeats a call that the engine's death interrupted."""
        while not self._is_closed:
            if self._is_engine_ready():
                client = self._client
                try:
                    return await getattr(client, name)(*args, **kwargs)
                except Exception:
                    if not client.resources.engine_dead:
                        raise
            await asyncio.sleep(_DEATH_POLL_INTERVAL_SECONDS)
        raise EngineDeadError

    async def _call_utility(
        self, original: Callable[..., Awaitable[Any]], method: str, *args: Any, **kwargs: Any
    ) -> Any:
        """vLLM's own call never returns if the engine dies."""
        resources = self._client.resources
        if method != RESUME_METHOD:
            self._calls.record_call(method)
        call = asyncio.ensure_future(original(method, *args, **kwargs))
        try:
            while not (await asyncio.wait([call], timeout=_DEATH_POLL_INTERVAL_SECONDS))[0]:
                if resources.engine_dead:
                    raise EngineDeadError
        finally:
            call.cancel()
        result = call.result()
        self._loras.record_success(method, args)
        if method in WAKE_CALLS and self._calls.is_paused:
            # Whether the call woke the engine depends on the earlier calls and on vLLM's version.
            pause_count = self._calls.pause_count
            if not await self._call_utility(original, "is_sleeping", **kwargs):
                self._calls.record_awake(pause_count)
        return result

    async def _send_request(self, request: Any) -> None:
        client = self._client
        try:
            await client.add_request_async(request)
        except Exception:
            if not client.resources.engine_dead:
                self._ledger.remove_request(request.request_id)
                raise

    async def _submit_requests(self) -> None:
        submissions = self._ledger.take_submissions()
        resumed = {request.request_id: tokens for request, tokens in submissions if tokens}
        if resumed:
            await self._client.call_utility_async(RESUME_METHOD, resumed)
        for request, _ in submissions:
            if request.request_id in self._ledger.entries:  # else it has just been aborted
                try:
                    await self._send_request(request)
                except Exception:  # it cannot be encoded
                    self._fail_request(request.request_id)

    def _fail_request(self, request_id: str) -> None:
        """Its client gets the engine's own error response."""
        self._ledger.remove_request(request_id)
        self._failed_ids.add(request_id)
        error = EngineCoreOutput(request_id, [], finish_reason=FinishReason.ERROR)
        self._client.outputs_queue.put_nowait(EngineCoreOutputs(outputs=[error]))

    async def _restart_engine(self) -> None:
        self._is_restarting, start_time = True, time.monotonic()
        try:
            await self._record_death()
            self._calls.check_restart()
            self._sessions.check_restart()
            self._loras.record_death()
            self._set_client(await asyncio.to_thread(self._launcher.start_next_engine))
            for request_id in list(self._failed_ids):  # their errors were in the old client's queue
                self._fail_request(request_id)
            for request_id, entry in list(self._ledger.entries.items()):
                if self._loras.has_lost_adapter(entry.request):
                    self._fail_request(request_id)
            for method, argument in self._loras.list_calls():
                with suppress(Exception):  # vLLM also loads an adapter when a request names it
                    await self._client.call_utility_async(method, argument)
            if self._client.resources.engine_dead:
                return  # the next iteration restarts it
            if not self._ledger.entries:
                self._launcher.prepare_spare()
        except BaseException as error:
            if isinstance(error, Exception) and not self._is_closed:
                supervisor.report_event("server_engine_lost", reason=describe_error(error))
            self.shutdown()
            if isinstance(error, Exception):
                raise EngineDeadError from error
            raise
        finally:
            self._is_restarting = False
        supervisor.report_event(
            "server_engine_restarted",
            total_ms=round((time.monotonic() - start_time) * 1e3, 3),
            request_count=len(self._ledger.entries),
        )

    async def _record_death(self) -> None:
        if time.monotonic() - self._start_time > _HEALTHY_SECONDS:
            self._death_count = 0
        self._death_count += 1
        exit_code = await asyncio.to_thread(self._launcher.stop_engine, self._client)
        if exit_code == 0:
            await asyncio.sleep(_SHUTDOWN_GRACE_SECONDS)
        if self._is_closed:
            raise RestartRefusedError("the server is shutting down")
        entries = self._ledger.entries
        request_ids = [request_id for request_id, entry in entries.items() if entry.is_submitted]
        supervisor.report_event(
            "server_engine_died",
            pids=self._launcher.pids,
            exit_code=exit_code,
            request_count=len(request_ids),
            request_ids=request_ids[:_MAX_REPORTED_REQUESTS],
        )
        if self._death_count >= MAX_CONSECUTIVE_DEATHS:
            raise RestartRefusedError(f"{self._death_count} engines in a row have died")
        if request := self._ledger.record_death(is_external_signal(exit_code)):
            self._has_isolated = True
            self._quarantine.add_request(request)
            self._fail_request(request.request_id)
            reason = "it kills the engine when it runs alone"
            supervisor.report_event("isolated", request_id=request.request_id, reason=reason)
