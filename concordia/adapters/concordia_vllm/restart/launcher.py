"""Starts engines from one configuration, and removes what a dead one leaves. It blocks."""

import pickle
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import psutil
from concordia_retry import supervisor

from .engine_spare import EngineSpawner
from .errors import RestartRefusedError
from .model_files import FileStats, stat_model_files
from .spare import kill_process_tree

_MAX_START_ATTEMPTS = 3
START_TIMEOUT_FACTOR, MIN_START_TIMEOUT_SECONDS = 3, 300.0  # the factor is of the first start
_RELEASE_TIMEOUT_SECONDS = 30.0
_EXIT_GRACE_SECONDS = 0.2  # for an engine that has reported its death to log the cause
_POLL_INTERVAL_SECONDS = 0.02


def _is_running(process: Any) -> bool:
    """A zombie's other threads can still hold its GPU memory."""
    with suppress(psutil.Error):
        return bool(
            process.is_running()
            and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
        )
    return False


def _list_shared_memory(processes: list[Any]) -> set[str]:
    """The segments of multiprocessing.shared_memory that `processes` have mapped."""
    paths: set[str] = set()
    for process in processes:
        with suppress(OSError):
            mappings = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            paths.update(re.findall(r" (/dev/shm/psm_\w+)$", mappings, re.MULTILINE))
    return paths


class EngineLauncher:
    """`create_client` is vLLM's `make_async_mp_client`, and `arguments` are its arguments."""

    def __init__(self, create_client: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._create_client, self._arguments = create_client, arguments
        self._config = arguments["vllm_config"]
        # A client writes the engine's properties into its configuration.
        self._pickled_config = bytes(ForkingPickler.dumps(self._config))
        self._spawner = EngineSpawner()
        self._processes: list[Any] = []  # the engine and its workers
        self._shared_memory_paths: set[str] = set()  # their queues, which a kill leaves behind
        self._model_files: FileStats = []
        self._is_closed, self._first_start_seconds = False, 0.0

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def start_first_engine(self) -> Any:
        start_time = time.monotonic()
        client = self._start_engine(self._arguments)
        self._first_start_seconds = time.monotonic() - start_time
        self._model_files = self._stat_model_files()
        return client

    def prepare_spare(self) -> None:
        """Starts the next engine's imports, unless they have started. It does not block."""
        self._spawner.prepare_spare(self._config.parallel_config.worker_cls.rpartition(".")[0])

    def stop_engine(self, client: Any) -> int:
        """Returns the engine's exit code, once its GPU memory is free."""
        engine = self._spawner.engine_process
        engine.join(_EXIT_GRACE_SECONDS)
        has_exited = engine.exitcode is not None
        for process in self._processes:  # their clean-up can hang on a dead GPU
            with suppress(psutil.Error):
                process.kill()
        client.shutdown()
        deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
        while time.monotonic() < deadline and (
            any(map(_is_running, self._processes)) or supervisor.list_gpu_pids() & set(self.pids)
        ):
            time.sleep(_POLL_INTERVAL_SECONDS)
        for path in self._shared_memory_paths - _list_shared_memory([psutil.Process()]):
            Path(path).unlink(missing_ok=True)
        return int(engine.exitcode) if has_exited else 1

    def start_next_engine(self) -> Any:
        """Raises RestartRefusedError if none starts, or if it differs from the first."""
        self.prepare_spare()  # if the engine died early, the workers' imports can still overlap
        failure = None
        for _ in range(_MAX_START_ATTEMPTS):
            self._check_model_files()
            config = pickle.loads(self._pickled_config)
            timeout = max(
                MIN_START_TIMEOUT_SECONDS, START_TIMEOUT_FACTOR * self._first_start_seconds
            )
            timer = threading.Timer(timeout, self._kill_starting_engine)  # vLLM waits forever
            timer.daemon = True
            timer.start()
            try:
                client = self._start_engine(self._arguments | {"vllm_config": config})
            except Exception as error:
                failure = error
                continue
            finally:
                timer.cancel()
            try:
                self._check_model_files()  # the start may have downloaded another revision
                if config.model_config.max_model_len < self._config.model_config.max_model_len:
                    raise RestartRefusedError("the new engine has a smaller max_model_len")
            except RestartRefusedError:
                client.shutdown()
                raise
            return client
        raise RestartRefusedError(
            f"the engine failed to start {_MAX_START_ATTEMPTS} times: {failure}"
        ) from failure

    def close(self, is_starting: bool) -> None:
        """May be called from any thread. `is_starting` also ends a start that is under way."""
        self._is_closed = True
        self._spawner.kill_spare()
        if is_starting:
            self._kill_starting_engine()

    def _kill_starting_engine(self) -> None:
        if engine := self._spawner.engine_process:
            kill_process_tree(engine)

    def _start_engine(self, arguments: dict[str, Any]) -> Any:
        if self._is_closed:
            raise RestartRefusedError("the server is shutting down")
        try:
            with self._spawner.replace_context():
                client = self._create_client(**arguments)
        finally:
            if self._is_closed:
                self._spawner.kill_spare()
        if self._is_closed:
            client.shutdown()
            raise RestartRefusedError("the server is shutting down")
        with suppress(psutil.Error):
            engine = psutil.Process(self._spawner.engine_process.pid)
            self._processes = [engine, *engine.children(recursive=True)]
        self._shared_memory_paths = _list_shared_memory(self._processes)
        return client

    def _stat_model_files(self) -> FileStats:
        return stat_model_files(self._config.model_config.model, self._config.model_config.revision)

    def _check_model_files(self) -> None:
        if self._stat_model_files() != self._model_files:
            raise RestartRefusedError("the model's files have changed since the server started")


def is_external_signal(exit_code: int) -> bool:
    """Whether the engine was ended from outside. It exits with 0 after SIGTERM and SIGINT."""
    return exit_code in (0, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)
