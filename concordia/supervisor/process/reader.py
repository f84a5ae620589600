"""The thread that receives a shim's messages.

It handles those that need no waiting, so that the program is never blocked, and queues the rest in
order for the dispatcher.
"""

import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from concordia.engine.client import Chunk
from concordia.events import Events
from concordia.settings import Settings
from concordia.supervisor.checkpoint.barriers import BarrierScheduler
from concordia.supervisor.checkpoint.bounded_log import BoundedLog
from concordia.supervisor.checkpoint.budget import MemoryBudget
from concordia.supervisor.checkpoint.checkpointer import Checkpointer
from concordia.supervisor.checkpoint.overhead import OverheadMeter
from concordia.supervisor.nccl.jobs import Jobs
from concordia.supervisor.nccl.rank import Rank
from concordia.supervisor.process.context import ProcessContext, Protection
from concordia.supervisor.process.operations import Operations
from interpose.protocol import (
    NO_DEVICE,
    VERSION,
    Kind,
    Message,
    State,
    receive_message,
)
from nccl_shim.messages import RankKind, RankMessage

if TYPE_CHECKING:
    from concordia.supervisor.hooks import Hooks

_KINDS_WITH_DESCRIPTOR = Kind.CHUNK_ADDED, Kind.IMAGE_LOADED, Kind.RANK_STARTED, Kind.SAVE_BASELINE
_MAX_BUDGET_BYTES = 1 << 40  # the shim reserves address space in proportion


class MessageReader:
    def __init__(
        self,
        context: ProcessContext,
        settings: Settings,
        events: Events,
        jobs: Jobs,
        get_free_bytes: Callable[[], int],
    ) -> None:
        self._get_free_bytes = get_free_bytes
        self._context, self._settings, self._events, self._jobs = context, settings, events, jobs
        self._shim, self._inbox = context.shim, context.inbox
        self._hooks: Hooks | None = None
        self._early_images: list[Message] = []  # libraries can be loaded before any context
        self._has_exited_cleanly = False
        self.has_died = False

    def run(self) -> None:
        try:
            self._read_messages()
        finally:
            self._inbox.post("end")

    def _read_messages(self) -> None:
        try:
            while message := receive_message(self._shim.request_socket):
                self._handle_message(message)
                del message  # it may hold a chunk
        except Exception as error:
            self._shim.abort(error)
        finally:
            self._handle_disconnect()

    def _handle_disconnect(self) -> None:
        context, shim = self._context, self._shim
        # A detached process keeps running without its supervisor.
        is_detached = not self._has_exited_cleanly and bool(shim.read_command_line())
        if is_detached and context.protection and not shim.is_hung_up:
            shim.disconnect("it has lost its connection to the supervisor")
        shim.set_state(State.FINISHED, "the process has ended")
        context.health_probe.has_ended = True
        shim.command_results.put(None)
        context.pauses.close()
        self._early_images.clear()
        if context.protection:
            self.has_died = not self._has_exited_cleanly and not is_detached
            context.protection.checkpointer.interrupt()
        if context.rank and is_detached:  # it still takes part in its peers' operations
            reason = "it has lost its supervisor"
            context.rank.send_message(RankMessage(RankKind.PROTECTION_LOST, reason=reason))
        if context.rank:
            context.rank.leave_job("has died" if self.has_died else None)

    def _handle_message(self, message: Message) -> None:
        context, shim, inbox = self._context, self._shim, self._inbox
        chunks = context.protection.checkpointer.chunks if context.protection else {}
        match message.kind:
            case Kind.HELLO:
                self._handle_hello(message)
            case Kind.EXITING | Kind.EXEC_FAILED:
                self._has_exited_cleanly = message.kind == Kind.EXITING
                inbox.post(message)
            case Kind.DISCONNECTING:
                shim.disconnect(message.reason)
                inbox.post(message)
            case Kind.NO_GPU:
                self._events.emit("no_gpu", reason=f"the driver reports {message.reason}")
            case Kind.STATE_CHANGED:
                shim.set_state(State(message.state), message.reason)
                if shim.is_protecting:
                    inbox.post(message)
                else:  # the engine is about to release its memory
                    inbox.post_unsynced(message)
            case Kind.JOURNAL_HIGH_WATER if context.protection:
                context.protection.budget.update_journal_limit()
                inbox.post(message)
            case Kind.PROBE_RESULT:
                context.health_probe.handle_reply(message)
            case Kind.STALLED:
                seconds = round(message.duration_ns / 1e9, 1)
                shim.emit("stalled", seconds=seconds, ending=message.is_aborting)
            case Kind.COMMAND_RESULT:
                shim.command_results.put(message)
            case kind if kind in _KINDS_WITH_DESCRIPTOR and not message.descriptor:
                shim.disable_protection("the supervisor has run out of file descriptors")
            case Kind.CHUNK_ADDED if message.descriptor:
                chunks[message.address] = Chunk(message.address, message.size, message.descriptor)
            case Kind.IMAGE_LOADED if not context.protection:
                self._early_images.append(message)
            case Kind.RANK_STARTED if message.descriptor and context.protection:
                context.rank = Rank(shim, message.descriptor, self._jobs, inbox.post)
                context.protection.scheduler.rank = context.rank
                inbox.post("wake")
            case Kind.HOOKS_READY:
                context.pauses.handle_hooks_ready(message)
            case Kind.MAY_HOOK | Kind.HOOK | Kind.HOOKED if self._hooks:
                self._hooks.handle_message(message)
            case Kind.CHUNK_REMOVED:
                chunks.pop(message.address, None)
                inbox.post_unsynced(message)
            case Kind.REFUSED:
                inbox.post_unsynced(message)
            # Replied to here, because the dispatcher may be waiting for a barrier.
            case Kind.SYNC_ENGINE if inbox.is_engine_synced:
                shim.send_reply()
            case Kind.GET_CHUNK if chunk := chunks.get(message.address):
                shim.send_reply(chunk.descriptor)
            case Kind.GET_CHUNK:
                shim.send_rejection(f"there is no chunk at {message.address:#x}")
            case _:
                inbox.post(message)

    def _handle_hello(self, hello: Message) -> None:
        context, shim, settings = self._context, self._shim, self._settings
        if hello.version != VERSION or not hello.descriptor:
            shim.disable_protection("its shim is from another version of Concordia")
            shim.send_rejection(shim.reason)
            return
        checkpointer = Checkpointer(
            hello.gpu_uuid,
            settings.log_budget,
            lambda reason: shim.emit("engine_restarted", reason=reason),
        )
        budget = MemoryBudget(settings, checkpointer, self._get_free_bytes)
        budget.update_journal_limit()
        overhead = OverheadMeter(checkpointer.shared_page, settings.max_overhead)
        log = BoundedLog(shim, checkpointer, budget, settings)
        scheduler = BarrierScheduler(shim, checkpointer, settings, log, overhead)
        operations = Operations(shim, scheduler, context.pauses, lambda: context.inbox.post("wake"))
        shim.start_command_sender(socket.socket(fileno=os.dup(hello.descriptor.fd)))
        context.health_probe.checkpointer = checkpointer
        context.inbox.shared_page = checkpointer.shared_page
        context.protection = Protection(
            hello.architecture, checkpointer, scheduler, operations, budget, overhead
        )
        if settings.hooks != "off":
            from concordia.supervisor.hooks import Hooks  # a slow import

            level: Literal["all", "entry"] = "all" if settings.hooks == "all" else "entry"
            self._hooks = Hooks(shim, hello.architecture, level)
        shim.send_reply(
            checkpointer.shared_page.descriptor,
            kind=Kind.CONFIG,
            keep_standby=settings.standby,
            unload_drivers=settings.unload_drivers,
            hooks_requested=self._hooks is not None,
            strict_overhead=settings.strict_overhead,
            budget_bytes=min(settings.log_budget, _MAX_BUDGET_BYTES),
            spare_device=NO_DEVICE if settings.spare_device is None else settings.spare_device,
            hang_timeout_ns=round((settings.hang_timeout or 0) * 1e9),
        )
        self._inbox.post_unsynced(hello)
        while self._early_images:
            self._inbox.post(self._early_images.pop(0))
