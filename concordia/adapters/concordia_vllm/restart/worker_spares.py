"""The engine's side: spares for its worker processes, which must be its own children.

A worker's environment and executable set its threads and NUMA binding, and take effect when it is
spawned. So each engine reports those of its workers, the next engine's spare spawns its own with
them, and one is used only if vLLM then asks for the same.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from multiprocessing import spawn
from typing import Any

from concordia_retry.wrapping import wrap_method

from .spare import Spare, SpareContext

REPLACEMENT_VARIABLE = "_CONCORDIA_REPLACEMENT_ENGINE"  # set in each engine but the first
_EXECUTOR_MODULE = "vllm.v1.executor.multiproc_executor"

_initial_environment: dict[str, str] = {}
_spares: dict[str, tuple[Spare, object]] = {}  # with their spawn settings, by process name
_report_lock = threading.Lock()  # vLLM 0.36 starts its workers from several threads


@dataclass
class WorkerLaunch:
    name: str
    module_name: str  # of its target
    executable: str
    environment_changes: dict[str, str | None]  # from the engine's initial one; None removes


def initialize_environment(is_replacement: bool) -> None:
    """Runs first in a spare engine, since imports change the environment."""
    if is_replacement:
        os.environ[REPLACEMENT_VARIABLE] = "1"
    _initial_environment.update(os.environ)


def _get_spawn_settings() -> object:
    return spawn.get_executable(), dict(os.environ), os.sched_getaffinity(0)


def _configure_spawn(executable: str, environment: Mapping[str, str | None]) -> None:
    spawn.set_executable(executable)
    for name in os.environ.keys() | environment.keys():
        if (value := environment.get(name)) is None:
            os.environ.pop(name, None)
        elif value != os.environ.get(name):  # setproctitle needs the others where exec put them
            os.environ[name] = value


def spawn_worker_spares(launches: list[WorkerLaunch]) -> None:
    """Runs in a spare engine."""
    executable, environment = spawn.get_executable(), dict(os.environ)
    try:
        for launch in launches:
            _configure_spawn(launch.executable, _initial_environment | launch.environment_changes)
            spare = Spare(is_daemon=True)
            spare.submit_call(partial(import_module, launch.module_name))
            _spares[launch.name] = spare, _get_spawn_settings()
    finally:
        _configure_spawn(executable, environment)


def run_engine(target: Callable[[], object], report_connection: Any) -> None:
    """Sends a WorkerLaunch to `report_connection` for each worker that `target` starts."""
    if executor_module := sys.modules.get(_EXECUTOR_MODULE):
        context = SpareContext(partial(_start_worker, report_connection))
        wrap_method(executor_module, "get_mp_context", partial(_replace_context, context))
    target()


def _replace_context(context: SpareContext, original: Callable[[], Any]) -> Any:
    default = original()  # it also updates the environment
    return context if default.get_start_method() == "spawn" else default


def _start_worker(report_connection: Any, process: Any, arguments: dict[str, Any]) -> Any:
    name, target = arguments["name"], arguments["target"]
    changes = {
        variable: os.environ.get(variable)
        for variable in os.environ.keys() | _initial_environment.keys()
        if os.environ.get(variable) != _initial_environment.get(variable)
    }
    with _report_lock:
        report_connection.send(
            WorkerLaunch(name, target.__module__, spawn.get_executable(), changes)
        )
    spare, settings = _spares.pop(name, (None, None))
    if spare and spare.process.is_alive() and settings == _get_spawn_settings():
        spare.start_target(name, partial(target, **arguments["kwargs"]))
        return spare.process
    if spare:
        logging.getLogger("vllm.concordia").info(
            "Concordia's spare for %s has exited, or has another environment: starting a new one",
            name,
        )
        spare.kill()
    process.start()
    return process
