"""The thread that handles a process's inbox. No other thread sends requests to its engine."""

import json
import os
import time

from concordia.engine.client import EngineError
from concordia.supervisor.process import images
from concordia.supervisor.process.context import ProcessContext, Protection
from concordia.supervisor.process.inbox import Item
from concordia.supervisor.process.recovery_state import RecoveryState
from concordia.syscalls import create_memfd
from interpose.protocol import (
    Descriptor,
    Kind,
    Message,
    State,
    read_address_ranges,
)
from nccl_shim.messages import RankKind, RankMessage


class Dispatcher:
    def __init__(self, context: ProcessContext, recovery: RecoveryState) -> None:
        self._context, self._recovery = context, recovery
        self._shim, self._inbox = context.shim, context.inbox
        self._last_engine_error = ""
        self._requested_file: Descriptor | str = ""  # for the reply, or the reason to reject

    def run(self) -> None:
        try:
            while (item := self._take_item()) != "end":
                self._handle_item(item)
                del item  # it may hold an image
        except Exception as error:
            self._shim.abort(error)
        finally:
            self._shim.close_sockets()
            if protection := self._context.protection:
                protection.checkpointer.close()
                protection.checkpointer.chunks.clear()

    def _take_item(self) -> Item:
        protection = self._context.active_protection
        timeout = protection.scheduler.get_time_until_due() if protection else None
        return self._inbox.take_item(timeout)

    def _handle_item(self, item: Item) -> None:
        context, shim = self._context, self._shim
        try:
            if protection := context.active_protection:
                self._handle_with_engine(protection, item)
                protection.scheduler.update_backpressure()
        except EngineError as error:
            self._last_engine_error = str(error)
            # A recovery may still move to a spare GPU.
            is_fault_next = item == "due" and self._inbox.has_pending_fault
            if not (self._recovery.is_recovering or is_fault_next):
                shim.disable_protection(str(error))
        if context.rank and shim.state == State.UNPROTECTED:
            context.rank.send_message(RankMessage(RankKind.PROTECTION_LOST, reason=shim.reason))
        if context.protection and not shim.is_protecting:
            context.protection.checkpointer.close()
        if isinstance(item, Message):
            self._reply_to_request(item)
            self._recovery.handle_message(item)
            if context.rank and item.kind == Kind.REFUSED:
                context.rank.leave_job("was refused a recovery")
        self._inbox.mark_handled(item)

    def _handle_with_engine(self, protection: Protection, item: Item) -> None:
        """Called only while the process is protected."""
        shim, scheduler, checkpointer = self._shim, protection.scheduler, protection.checkpointer
        if isinstance(item, RankMessage):
            scheduler.handle_rank_message(item)
        elif item == "due" and scheduler.get_time_until_due() == 0:  # work may have prolonged a gap
            if scheduler.needs_precopy:
                self._inbox.reset_drain_mode(has_waiter=False)
                scheduler.precopy_pages()
            else:
                scheduler.request_barrier()
        if not isinstance(item, Message):
            return
        match item.kind:
            case Kind.HELLO | Kind.SYNC_ENGINE | Kind.CHUNK_REMOVED:
                checkpointer.sync_engine()
            case Kind.DISCARD_CHUNKS:
                checkpointer.discard_chunks(item.gpu_uuid)
            case Kind.IMAGE_LOADED if item.descriptor:
                self._inspect_image(item, item.descriptor, protection.architecture)
            case Kind.BARRIER_INSERTED:
                self._inbox.reset_drain_mode(scheduler.has_waiter)
                scheduler.handle_inserted(item.barrier_id)
            case Kind.BARRIER_DECLINED:
                scheduler.handle_declined(item.is_checkpoint_current)
            case Kind.BARRIER_TIMED:
                scheduler.handle_pause_time(item.barrier_id, item.pause_ns / 1e9)
            case Kind.JOURNAL_HIGH_WATER:
                scheduler.handle_journal_high_water(item.is_urgent)
            case Kind.LEVEL_CHANGED:
                shim.level = "step retry" if item.is_step_retry else "exact replay"
                checkpointer.reset_coverage(for_step_retry=item.is_step_retry)
                shim.emit("level", level=shim.level, reason=item.reason or None)
            case Kind.SAVE_BASELINE if item.descriptor:
                checkpointer.limit_coverage(read_address_ranges(item.descriptor))
                scheduler.requested_until = time.monotonic()
            case Kind.COMPILE_KV_HANDLER:
                cubin = Descriptor(create_memfd("concordia-kv-handler"))
                error = checkpointer.compile_kv_handler(json.loads(item.macros_json), cubin)
                self._requested_file = error or cubin
            case Kind.GET_LOG:
                self._requested_file = checkpointer.log_descriptor or ""
            case Kind.GET_PAGE_TABLE:
                self._requested_file = checkpointer.export_page_table()
            case Kind.FAULT:
                self._recovery.check_fault_rate()
            case Kind.START_RESTORE if scheduler.is_behind_peers:
                reason = "its engine died before it committed the job's last checkpoint"
                shim.disable_protection(reason)
            case Kind.START_RESTORE:
                self._recovery.restore_reply = None  # in case `restore` raises
                self._recovery.restore_reply = checkpointer.restore()

    def _reply_to_request(self, message: Message) -> None:
        """Called in every state, because the shim is waiting."""
        shim, restore_reply = self._shim, self._recovery.restore_reply
        match message.kind:
            case Kind.SYNC_ENGINE | Kind.DISCARD_CHUNKS:
                shim.send_reply()
            case Kind.WAIT_FOR_RESTORE if shim.is_protecting and restore_reply:
                shim.send_reply(kind=Kind.RESTORED, barrier_id=restore_reply.checkpoint)
            case Kind.WAIT_FOR_RESTORE:
                shim.send_rejection(shim.reason or self._last_engine_error)
            case Kind.COMPILE_KV_HANDLER | Kind.GET_LOG | Kind.GET_PAGE_TABLE:
                requested_file, self._requested_file = self._requested_file, ""
                if isinstance(requested_file, Descriptor):
                    shim.send_reply(requested_file)
                else:
                    shim.send_rejection(requested_file or shim.reason)

    def _inspect_image(self, image: Message, descriptor: Descriptor, architecture: int) -> None:
        try:
            names = images.list_mutable_variables(descriptor, image.size, architecture)
        except images.UnsupportedImageError as error:
            self._shim.disable_protection(str(error))
            return
        symbols = Descriptor(create_memfd("concordia-symbols")) if names else None
        text = "".join(f"{name}\0" for name in names).encode()
        size = os.write(symbols.fd, text) if symbols else 0
        self._shim.send_command(
            Kind.TRACK_VARIABLES, symbols, handle=image.handle, serial=image.serial, size=size
        )
