"""concordia-run. Its imports delay every command that it starts, so they are few and light."""

import ctypes
import os
import re
import sys
from itertools import count
from pathlib import Path
from typing import NoReturn

from concordia.commands.child import Child, read_original_environment
from concordia.commands.restart import PROCESS_FAILURE_STATUS, Outcome, run_with_restarts
from concordia.commands.state import DefaultState, Ending
from concordia.commands.supervisor_client import SupervisorClient
from concordia.events import Events, print_message
from concordia.settings import (
    ADAPTERS_VARIABLE,
    ATTEMPT_VARIABLE,
    CONTROL_VARIABLE,
    DECLARED,
    INTERNAL_VARIABLES,
    KV_PARITY_VARIABLE,
    SUPERVISOR_VARIABLE,
    SettingError,
    Settings,
    check_unknown_variables,
)

LAUNCHER_FAILURE_STATUS = 125
_ADAPTER_DIRECTORY = str(Path(__file__).parents[1] / "adapters")

Flags = dict[str, str | bool | None]


def get_version() -> str:
    from importlib.metadata import version  # kept off the start-up path

    return version("concordia")


def _parse_options(arguments: list[str]) -> tuple[list[str], Flags]:
    import argparse

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise SettingError(f"{message} (see concordia-run --help)")

    parser = Parser(
        prog="concordia-run",
        usage="%(prog)s [OPTION]... [--] COMMAND [ARG]...",
        description="Run a CUDA program so that it survives GPU faults.",
        epilog="--show-completion SHELL prints a completion script for bash, zsh or fish. "
        "The exit status is the command's, or 128+n if signal n killed it; 125 if "
        "concordia-run itself fails, 126 if the command cannot be run, 127 if it is not found.",
        allow_abbrev=False,
    )
    for setting in DECLARED:
        text = f"{setting.purpose} ({setting.variable}; default: {setting.default})"
        text = text.replace("%", "%%")
        if setting.form:
            parser.add_argument(setting.flag, metavar=setting.form, help=text)
        else:
            parser.add_argument(setting.flag, action=argparse.BooleanOptionalAction, help=text)

    class PrintVersion(argparse.Action):
        def __call__(self, *_: object, **__: object) -> NoReturn:
            print(f"concordia-run {get_version()}")
            raise SystemExit

    parser.add_argument("--version", action=PrintVersion, nargs=0, help="print the version")
    if any(each.startswith("--show-completion") for each in arguments):
        import shtab  # kept off the start-up path

        shtab.add_argument_to(parser, "--show-completion")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    flags = vars(parser.parse_args(arguments))
    return flags.pop("command"), flags


def _parse_arguments(command: list[str]) -> tuple[list[str], Flags]:
    flags: Flags = {}
    if command and command[0].startswith("-") and command[0] != "--":  # else spare the import
        command, flags = _parse_options(command)
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise SettingError("no command was given (see concordia-run --help)")
    return command, flags


def get_driver_error() -> str | None:
    """Why NVIDIA's driver library cannot be loaded, or None if it can. Nothing in it is called."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return str(error)
    return None


def _list_other_preloads(preloads: str, shim: Path) -> list[str]:
    return [each for each in re.findall(r"[^ :]+", preloads) if Path(each).name != shim.name]


def create_preload_environment(shim: Path, environment: dict[str, str]) -> dict[str, str]:
    """The variables that make the loader add the shim, once, after any preloads already there."""
    if not shim.is_file():
        raise SettingError(f"{shim} is missing: install Concordia again to build it")
    if re.search(r"[:;$]", str(shim)):
        raise SettingError(
            f"the loader cannot preload {shim}: install Concordia under a path with no : ; or $"
        )
    others = _list_other_preloads(environment.get("LD_PRELOAD", ""), shim)
    variables = {"LD_PRELOAD": ":".join([*others, shim.name if " " in str(shim) else str(shim)])}
    if " " in str(shim):  # a space separates names in LD_PRELOAD, but not in the search path
        directories = filter(None, [environment.get("LD_LIBRARY_PATH"), str(shim.parent)])
        variables["LD_LIBRARY_PATH"] = ":".join(directories)
    # AddressSanitizer would refuse to start behind any preloaded library.
    options = filter(None, ["verify_asan_link_order=0", environment.get("ASAN_OPTIONS")])
    return variables | {"ASAN_OPTIONS": ":".join(options)}


def _create_session_environment(state_dir: Path, flags: Flags) -> dict[str, str]:
    """A Session reads its settings inside the command, which may have changed its directory."""
    given = {
        setting.variable: str(flags[setting.name])
        for setting in DECLARED
        if setting.name in ("state_budget", "fsync") and flags.get(setting.name) is not None
    }
    return given | {"CONCORDIA_STATE_DIR": str(state_dir.absolute())}


def _remove_outer_run(environment: dict[str, str]) -> dict[str, str]:
    """Removes an enclosing concordia-run's internal variables, and its adapters' directory, which
    may be that of another installation.
    """
    inherited = {name: text for name, text in environment.items() if name not in INTERNAL_VARIABLES}
    if "PYTHONPATH" in inherited:
        directories = _ADAPTER_DIRECTORY, environment.get(ADAPTERS_VARIABLE)
        paths = inherited["PYTHONPATH"].split(":")
        inherited["PYTHONPATH"] = ":".join(each for each in paths if each not in directories)
    return inherited


def _add_shim(environment: dict[str, str]) -> dict[str, str]:
    from interpose import LIBRARY

    # A buffer that NCCL registers during a capture can be written by peers, behind a checkpoint.
    environment = (
        {"NCCL_GRAPH_REGISTER": "0"}
        | environment
        | create_preload_environment(LIBRARY, environment)
    )
    environment[ADAPTERS_VARIABLE] = _ADAPTER_DIRECTORY
    # Inside another concordia-run, our engines must not come under its protection.
    if os.environ.pop(SUPERVISOR_VARIABLE, None):
        others = _list_other_preloads(os.environ.get("LD_PRELOAD", ""), LIBRARY)
        os.environ["LD_PRELOAD"] = ":".join(others)
    return environment


def _add_adapters(environment: dict[str, str]) -> dict[str, str]:
    """Engine restart needs no driver. With one, the shim does this in each process."""
    paths = filter(None, [environment.get("PYTHONPATH"), _ADAPTER_DIRECTORY])
    return environment | {"PYTHONPATH": ":".join(paths)}


def _get_ending(outcome: Outcome, child: Child) -> Ending:
    return "failure" if child.is_stop_requested or outcome.status or outcome.failure else "success"


def _run(child: Child) -> int:
    command, flags = _parse_arguments(sys.argv[1:])
    for warning in check_unknown_variables(os.environ):
        print_message(warning)
    settings = Settings.load(os.environ, flags)
    events = Events(settings)
    driver_error = get_driver_error()
    environment = _remove_outer_run(read_original_environment())
    environment = (_add_adapters if driver_error else _add_shim)(environment)
    if settings.kv_parity:
        environment[KV_PARITY_VARIABLE] = str(settings.kv_parity)
    state = DefaultState(events)
    environment |= _create_session_environment(settings.state_dir or state.path, flags)
    supervisor = SupervisorClient(settings, events, state, child)
    run_id, attempt_numbers = os.urandom(16).hex(), count(1)

    def run_attempt(is_last: bool) -> Outcome:
        environment[ATTEMPT_VARIABLE] = f"{run_id}:{next(attempt_numbers)}"
        supervisor.start_process()
        address, environment[CONTROL_VARIABLE] = supervisor.start_attempt()
        if not driver_error:
            environment[SUPERVISOR_VARIABLE] = address
        child.spawn(command, environment, state.marker)
        if is_last:
            child.release_descriptors(keep_files=True)
        if settings.restart:
            supervisor.watch_command(child.pid)
        status, (failed_process_count, kill_reason) = child.wait(), supervisor.get_failures()
        if kill_reason:
            status = PROCESS_FAILURE_STATUS
        return Outcome(status, failed_process_count, kill_reason)

    outcome = Outcome(LAUNCHER_FAILURE_STATUS)
    try:
        supervisor.start_process()
        if driver_error:
            events.emit("no_gpu", reason=driver_error)
        if settings.restart:
            outcome = run_with_restarts(run_attempt, settings.restart, child, supervisor, events)
        else:
            outcome = run_attempt(is_last=True)
    finally:
        supervisor.finish_run(_get_ending(outcome, child))
    return outcome.status


def main() -> NoReturn:
    child = Child()
    try:
        status = _run(child)
    except (SettingError, OSError) as error:
        print_message(str(error))
        status = LAUNCHER_FAILURE_STATUS
    child.propagate_ctrl_c()
    os._exit(status)  # all is closed, and the interpreter's own clean-up would delay the caller


if __name__ == "__main__":
    main()
