"""One process's memory and log, and an engine over them that is restarted when it dies."""

import os
from collections.abc import Callable, Iterable

from concordia.engine import messages
from concordia.engine.client import (
    GRANULE_BYTES,
    Chunk,
    EngineClient,
    EngineError,
    get_granule_mask,
)
from concordia.engine.messages import PrepareResult, Reply, Request
from concordia.syscalls import create_memfd
from interpose.protocol import Descriptor, SharedPage

_MAX_RESTARTS = 3  # in a row, with no checkpoint or restore in between


class LogFullError(Exception):
    """A checkpoint did not fit. The engine has cleared the log, so the last one is gone too."""


def _merge_ranges(ranges: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for each in sorted(ranges, key=lambda each: each.start):
        if merged and each.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, each.stop))
        else:
            merged.append(each)
    return merged


class Checkpointer:
    """Methods raise EngineError only when a restart cannot help.

    `prepare`, `precopy_pages` and `commit` can raise LogFullError.
    """

    def __init__(self, gpu: bytes, budget: int, on_restart: Callable[[str], None]) -> None:
        self._gpu, self._budget, self._on_restart = gpu, budget, on_restart
        self.log_descriptor: Descriptor | None = Descriptor(create_memfd("concordia-log"))
        self.shared_page = SharedPage(Descriptor(create_memfd("concordia-barriers")))
        self.chunks: dict[int, Chunk] = {}  # by address; the reader thread changes it
        # Masks of the granules in the next checkpoint and in the last. None stands for all.
        self._coverage: int | None = None
        self._committed_coverage: int | None = None
        self.engine = self._start_engine()
        self._restart_count = 0
        self._is_interrupted = False

    @property
    def log_bytes(self) -> int:
        return os.fstat(log.fd).st_blocks * 512 if (log := self.log_descriptor) else 0

    @property
    def covered_bytes(self) -> int:
        """The device memory that the next checkpoint scans."""
        if self._coverage is not None:
            return self._coverage.bit_count() * GRANULE_BYTES
        return sum(chunk.size for chunk in self.chunks.copy().values())

    @property
    def gpu(self) -> bytes:
        return self._gpu

    def sync_engine(self) -> None:
        """Waits until the engine has mapped exactly `chunks`."""
        self._request_with_retry(messages.Ping())

    def discard_chunks(self, gpu: bytes) -> None:
        """Releases all chunks. The shim allocates them again on `gpu`."""
        self.chunks.clear()
        if gpu == self._gpu:
            self.sync_engine()
        else:
            self.engine.close()
            self._gpu, self._restart_count = gpu, 0
            self.engine = self._start_engine()

    def limit_coverage(self, excluded_ranges: Iterable[range]) -> None:
        """Later checkpoints hold the chunks that exist now, less the granules that lie wholly in
        `excluded_ranges`.
        """
        coverage = sum(chunk.granule_mask for chunk in self.chunks.copy().values())
        for addresses in _merge_ranges(excluded_ranges):
            coverage &= ~get_granule_mask(addresses)
        self._coverage = coverage

    def reset_coverage(self, for_step_retry: bool) -> None:
        """Step retry covers nothing until its first baseline, and exact replay covers all."""
        self._coverage = self._committed_coverage = 0 if for_step_retry else None

    def compile_kv_handler(self, macros: dict[str, int], output: Descriptor) -> str | None:
        """Writes the cubin to `output`, or returns the compiler's error."""
        return self._request_with_retry(messages.CompileKVHandler(macros), output).compile_error

    def export_page_table(self) -> Descriptor:
        table = Descriptor(create_memfd("concordia-page-table"))
        self._request_with_retry(messages.ExportPageTable(), table)
        return table

    def restore(self) -> Reply:
        self._coverage = self._committed_coverage
        reply = self._request_with_retry(messages.Restore())
        self._restart_count = 0
        return reply

    def commit(self, barrier_id: int) -> bool:
        """Returns False if the engine that prepared `barrier_id` has been restarted since."""
        reply = self._request_with_retry(messages.Commit(barrier_id))
        if reply.is_log_full:
            raise LogFullError
        if reply.checkpoint != barrier_id:
            return False
        self._committed_coverage = self._coverage
        return True

    def prepare(self, barrier_id: int, hold: bool, log_limit: int) -> PrepareResult | None:
        """Returns None if the engine died."""
        try:
            reply = self._send_request(messages.Prepare(barrier_id, hold, log_limit))
        except EngineError as error:
            self.shared_page.abandon_barrier(barrier_id)
            self._restart(error)
            return None
        return self._accept_prepare_reply(reply)

    def precopy_pages(self, log_limit: int) -> PrepareResult | None:
        return self._accept_prepare_reply(self._request_with_retry(messages.Precopy(log_limit)))

    def clear_log(self) -> None:
        self._request_with_retry(messages.ClearLog())

    def interrupt(self) -> None:
        """Kills the engine and disables restarts. Any thread may call it."""
        self._is_interrupted = True
        self.engine.kill()

    def close(self) -> None:
        """Keeps the chunks: after a recovery, only the supervisor can export them."""
        self.engine.close()
        self.log_descriptor = None  # not truncated, because a suspended process holds the file too

    def _accept_prepare_reply(self, reply: Reply) -> PrepareResult | None:
        self._restart_count = 0
        if reply.is_log_full:
            raise LogFullError
        return reply.prepare_result

    def _send_request(self, request: Request, descriptor: Descriptor | None = None) -> Reply:
        self.engine.sync_chunks(self.chunks.copy(), self._coverage)
        return self.engine.send_request(request, descriptor)

    def _request_with_retry(self, request: Request, descriptor: Descriptor | None = None) -> Reply:
        while True:
            try:
                return self._send_request(request, descriptor)
            except EngineError as error:
                self._restart(error)

    def _start_engine(self) -> EngineClient:
        if not self.log_descriptor:
            raise EngineError("the log is closed")
        return EngineClient(self._gpu, self.log_descriptor, self.shared_page, self._budget)

    def _restart(self, error: EngineError) -> None:
        self.engine.close()
        if self._is_interrupted:
            raise error
        # Started even if this raises: resuming a suspended program needs an engine.
        self.engine = self._start_engine()
        self._restart_count += 1
        if error.is_permanent:
            raise error
        if self._restart_count > _MAX_RESTARTS:
            self._restart_count = 0
            raise EngineError(f"the checkpoint engine keeps failing: {error}")
        self._on_restart(str(error))
