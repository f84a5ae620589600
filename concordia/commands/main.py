"""The `concordia` command: look at running programs, and try them with real faults."""

import math
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any, NoReturn

import typer

from concordia import control
from concordia.commands import demo, doctor, drill, log, report, status
from concordia.commands.run import get_driver_error, get_version
from concordia.errors import RequestRejectedError
from concordia.events import print_message
from concordia.settings import SettingError

app = typer.Typer(
    help="Look at programs running under concordia-run, and try them with real GPU faults.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(log.app, name="log")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"concordia {get_version()}")
        raise typer.Exit


@app.callback()
def _accept_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except (RequestRejectedError, SettingError) as error:
        print_message(str(error))
        raise typer.Exit(1) from None


def _require_demo_extra() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise RequestRejectedError(
            "the demo's model needs torch and transformers: install Concordia's `demo` extra"
        )


@app.command("status")
def show_status(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Show it again every second, until Ctrl-C.")
    ] = False,
) -> None:
    """Show whether each of your processes is protected, and if not, why."""
    if watch:
        status.watch_status(as_json)
    else:
        raise typer.Exit(0 if status.show_status(as_json) else 1)


Pid = Annotated[
    int | None,
    typer.Argument(min=1, help="The process, or its concordia-run. Optional with just one."),
]


def _operate(
    pid: int | None, operation: control.Operation, past_tense: str, device: int | None = None
) -> None:
    found, errors = status.collect_status()
    for error in errors:
        print_message(error)
    chosen = [(client, each) for client, each in found if pid in (None, each.pid, client.pid)]
    with _exit_on_error():
        if pid is None and errors:
            raise RequestRejectedError("the list of processes is incomplete: give a PID")
        if not chosen:
            subject = "none of your processes is" if pid is None else f"process {pid} is not"
            raise RequestRejectedError(f"{subject} using a GPU under concordia-run")
        if len(chosen) > 1:
            pids = ", ".join(str(process.pid) for _, process in chosen)
            raise RequestRejectedError(f"there are several processes ({pids}): give the PID of one")
        ((client, process),) = chosen
        client.operate(process.pid, operation, device)
    print(f"{past_tense} process {process.pid}.")


@app.command()
def inject(
    pid: Pid = None,
    lose_memory: Annotated[
        bool,
        typer.Option("--lose-memory", help="Throw all its GPU memory away, as after an ECC error."),
    ] = False,
) -> None:
    """Cause a real GPU fault in a protected process."""
    _operate(pid, "inject-memory-loss" if lose_memory else "inject", "Injected a fault into")


@app.command()
def checkpoint(pid: Pid = None) -> None:
    """Wait until a checkpoint holds all the work that a process has queued so far."""
    _operate(pid, "checkpoint", "Checkpointed")


@app.command()
def pause(pid: Pid = None) -> None:
    """Stop a process's running kernels at their hooks, and let it queue no more work."""
    _operate(pid, "pause", "Paused")


@app.command()
def suspend(pid: Pid = None) -> None:
    """Stop a process at its next CUDA call, and give back its GPU memory."""
    _operate(pid, "suspend", "Suspended")


@app.command()
def resume(
    pid: Pid = None,
    device: Annotated[
        int | None,
        typer.Option(min=0, help="Another GPU of the same model, as the process numbers it."),
    ] = None,
) -> None:
    """Let a paused process go on, or a suspended one once its GPU memory is restored."""
    _operate(pid, "resume", "Resumed", device)


def _require_driver() -> None:
    if reason := get_driver_error():
        raise RequestRejectedError(f"the drill needs an NVIDIA GPU and its driver: {reason}")


def _run_server_drill(
    command: list[str], url: str, fault_count: int, lose_memory: bool, overrides: dict[str, Any]
) -> NoReturn:
    # aiohttp is slow to import, and no other command needs it.
    from concordia.commands import server_drill, server_report
    from concordia.commands.server_url import normalize_url

    console = report.create_console()
    # The server is in its own session, so it ends only if the drill unwinds.
    for signal_number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    with _exit_on_error():
        options = server_drill.Options(normalize_url(url), fault_count, lose_memory, **overrides)
        if not command:
            raise RequestRejectedError(
                "--url needs the server's command, as in: -- vllm serve MODEL"
            )
        _require_driver()
        result = server_drill.run_drill(command, options, partial(console.print, soft_wrap=True))
    console.print(server_report.format_report(result), soft_wrap=True)
    raise typer.Exit(1 if result.list_problems() else 0)


@app.command("drill", context_settings={"allow_interspersed_args": False})
def run_drill(
    command: Annotated[
        list[str] | None,
        typer.Argument(help="With its arguments. Default: a small language model."),
    ] = None,
    faults: Annotated[int, typer.Option(min=1, max=10_000, help="How many to inject.")] = 3,
    lose_memory: Annotated[
        bool, typer.Option("--lose-memory", help="Each fault also throws all GPU memory away.")
    ] = False,
    url: Annotated[
        str | None,
        typer.Option(help="The command is an OpenAI-compatible server that will listen here."),
    ] = None,
    clients: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Concurrent requests. Default: 32.")
    ] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, max=10_000_000, help="Prompt length. Default: 1024.")
    ] = None,
    output_tokens: Annotated[
        int | None, typer.Option(min=1, max=10_000_000, help="Mean output length. Default: 256.")
    ] = None,
    fault_interval: Annotated[
        float | None,
        typer.Option(min=0.1, max=86_400, help="Mean seconds between faults. Default: 3."),
    ] = None,
    startup_timeout: Annotated[
        int | None, typer.Option(min=1, help="Seconds for the server to answer. Default: 900.")
    ] = None,
) -> None:
    """Run a command clean, then with real faults, and compare its output and exit status.

    With --url, start a server instead, inject faults under streaming load, and report failed
    requests and stalls. The options listed after --url need it.
    """
    server_options = {
        "client_count": clients,
        "prompt_token_count": prompt_tokens,
        "output_token_count": output_tokens,
        "fault_interval": fault_interval,
        "startup_timeout": startup_timeout,
    }
    overrides = {name: value for name, value in server_options.items() if value is not None}
    if fault_interval is not None and math.isnan(fault_interval):
        raise typer.BadParameter("nan is not a number of seconds", param_hint="--fault-interval")
    if url is not None:
        _run_server_drill(command or [], url, faults, lose_memory, overrides)
    if overrides:
        raise typer.BadParameter(
            "--clients, --prompt-tokens, --output-tokens, --fault-interval and --startup-timeout "
            "need --url"
        )
    console = report.create_console()
    # Unwind as after Ctrl-C, so that the command does not outlive the drill.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _exit_on_error():
        _require_driver()
        if not command:
            _require_demo_extra()
        result = drill.run_drill(
            command or [sys.executable, "-m", "concordia.demo"], faults, console.print, lose_memory
        )
    console.print(report.format_timeline(result))
    console.print(report.format_result(result), soft_wrap=True)
    raise typer.Exit(1 if result.list_problems() else 0)


@app.command("demo")
def run_demo(
    cpu: Annotated[bool, typer.Option("--cpu", help="Leave any GPU alone.")] = False,
    model: Annotated[
        str, typer.Option(help="The chat model to use without a GPU: a hub name or a directory.")
    ] = demo.MODEL,
) -> None:
    """With a GPU, run the drill. Without, kill a model mid-answer and watch it finish."""
    with _exit_on_error():
        _require_demo_extra()
        if not cpu and demo.has_torch_gpu():
            run_drill()
        else:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            raise typer.Exit(0 if demo.run_demo(model, report.create_console()) else 1)


@app.command("doctor")
def run_doctor() -> None:
    """Try each driver behaviour that recovery relies on, and say what to do about failures."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console, healthy = report.create_console(), True
    for finding in doctor.run_checks():
        console.print(finding)
        healthy &= finding.outcome == "ok"
    raise typer.Exit(0 if healthy else 1)


if __name__ == "__main__":
    app(prog_name="concordia")
