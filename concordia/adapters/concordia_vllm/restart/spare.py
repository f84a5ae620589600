"""A process that is spawned, and does its imports, before its target is known."""

import multiprocessing
import multiprocessing.util
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.context import set_spawning_popen
from multiprocessing.reduction import ForkingPickler, recv_handle, send_handle
from typing import Any

import psutil

SPAWN_CONTEXT = multiprocessing.get_context("spawn")

_received_descriptors: list[int] = []  # in a spare, those of its target's arguments


@dataclass
class _Handoff:
    name: str
    import_paths: list[str]
    pickled_call: bytes
    descriptor_count: int


class _DescriptorCollector:
    """Stands in for multiprocessing's Popen, without which a lock or a pipe cannot be pickled."""

    @dataclass
    class DupFd:
        index: int

        def detach(self) -> int:
            return _received_descriptors[self.index]

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return len(self.descriptors) - 1


def _run_spare(connection: Any) -> None:
    interrupt_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    with connection:
        try:
            while not isinstance(message := connection.recv(), _Handoff):
                with suppress(Exception):  # the target repeats the work, and reports a failure
                    message()
        except EOFError:
            return
        _received_descriptors.extend(
            recv_handle(connection) for _ in range(message.descriptor_count)
        )
    signal.signal(signal.SIGINT, interrupt_handler)
    multiprocessing.current_process().name = message.name
    sys.path += [path for path in message.import_paths if path not in sys.path]
    pickle.loads(message.pickled_call)()


def kill_process_tree(process: Any) -> None:
    """`process` is a started multiprocessing.Process."""
    descendants = []
    with suppress(psutil.Error):
        if process.exitcode is None:
            descendants = psutil.Process(process.pid).children(recursive=True)
    for each in (*descendants, process):
        with suppress(psutil.Error):
            each.kill()


class Spare:
    """It exits if its parent does before `start_target`."""

    def __init__(self, is_daemon: bool = False) -> None:
        self._connection, child_connection = SPAWN_CONTEXT.Pipe()
        self.process = SPAWN_CONTEXT.Process(
            target=_run_spare, args=(child_connection,), name="Spare", daemon=is_daemon
        )
        with child_connection:
            self.process.start()
        # At exit, multiprocessing runs this before it joins its children.
        self.kill = multiprocessing.util.Finalize(
            None, kill_process_tree, (self.process,), exitpriority=0
        )

    def submit_call(self, function: Callable[[], object]) -> None:
        """The spare calls `function`, and ignores its failure."""
        with suppress(OSError):
            self._connection.send(function)

    def start_target(self, name: str, target: Callable[[], object]) -> None:
        """`target` may hold whatever a spawned process's arguments may."""
        collector = _DescriptorCollector()
        set_spawning_popen(collector)  # type: ignore[arg-type]
        try:
            pickled_call = bytes(ForkingPickler.dumps(target))
        finally:
            set_spawning_popen(None)
        self.process.name, descriptors = name, collector.descriptors
        with self._connection:
            self._connection.send(_Handoff(name, sys.path, pickled_call, len(descriptors)))
            for descriptor in descriptors:
                send_handle(self._connection, descriptor, self.process.pid)
        self.kill.cancel()


class SpareContext:
    """A multiprocessing context in which `start_process` starts each process.

    It gets the unstarted Process and the arguments of its constructor, and returns a started one.
    """

    def __init__(self, start_process: Callable[[Any, dict[str, Any]], Any]) -> None:
        self._start_process = start_process

    def __getattr__(self, name: str) -> Any:
        return getattr(SPAWN_CONTEXT, name)

    def Process(self, **arguments: Any) -> "_ProcessProxy":
        return _ProcessProxy(self._start_process, arguments)


class _ProcessProxy:
    def __init__(self, start_process: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._start_process, self._arguments = start_process, arguments
        self._process = SPAWN_CONTEXT.Process(**arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    def start(self) -> None:
        self._process = self._start_process(self._process, self._arguments)
