"""The API server's side: each EngineCore is a spare first, which has imported vLLM."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any

from .spare import SPAWN_CONTEXT, Spare, SpareContext
from .worker_spares import initialize_environment, run_engine, spawn_worker_spares

_replacement: ContextVar[SpareContext | None] = ContextVar("replacement", default=None)


def get_context(original: Callable[[], Any]) -> Any:
    """Wraps vLLM's `get_mp_context`."""
    return _replacement.get() or original()


class EngineSpawner:
    def __init__(self) -> None:
        self._spare: Spare | None = None
        self._launch_reader: Any = None  # None once the spare is prepared
        self.engine_process: Any = None  # the newest

    @contextmanager
    def replace_context(self) -> Iterator[None]:
        """Replaces the multiprocessing context with which vLLM starts EngineCore."""
        token = _replacement.set(SpareContext(self._start_engine))
        try:
            yield
        finally:
            _replacement.reset(token)

    def prepare_spare(self, worker_module_name: str) -> None:
        """Call once the engine is ready. Later calls for the same engine do nothing."""
        if not (self._spare and self._launch_reader):
            return
        reader, self._launch_reader, launches = self._launch_reader, None, []
        with reader, suppress(EOFError, OSError):  # the engine may have died
            while reader.poll():
                launches.append(reader.recv())
        self._spare.submit_call(partial(spawn_worker_spares, launches))
        self._spare.submit_call(partial(import_module, "vllm.v1.engine.core"))
        if not launches:  # the worker is in the engine's process
            self._spare.submit_call(partial(import_module, worker_module_name))

    def kill_spare(self) -> None:
        if self._spare:
            self._spare.kill()

    def _spawn_spare(self) -> Spare:
        spare = Spare()
        spare.submit_call(partial(initialize_environment, self.engine_process is not None))
        return spare

    def _start_engine(self, _process: Any, arguments: dict[str, Any]) -> Any:
        spare, self._spare = self._spare, None
        if not (spare and spare.process.is_alive()):
            spare = self._spawn_spare()
        self.engine_process = spare.process
        self._launch_reader, writer = SPAWN_CONTEXT.Pipe()  # a socket, for its larger buffer
        target = partial(arguments["target"], **arguments["kwargs"])
        with writer:
            spare.start_target(arguments["name"], partial(run_engine, target, writer))
        # vLLM has set the engine's environment and NUMA binding for the duration of this call.
        with suppress(OSError):
            self._spare = self._spawn_spare()
        return spare.process
