"""`concordia log`: look at, check and shrink named state that no program has open."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from concordia.commands import report
from concordia.events import escape_unprintable, print_message
from concordia.settings import SettingError, Settings

if TYPE_CHECKING:
    from concordia.log import Manifest, StateDirectory

app = typer.Typer(
    help="Look at, check and shrink named state.", no_args_is_help=True, rich_markup_mode=None
)

DirectoryArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="A state directory, or the directory above several.")
]


def _for_each_log(
    directory: Path, callback: "Callable[[StateDirectory, Manifest], None]", write: bool = False
) -> None:
    """Calls `callback` for each log in `directory`. An error in one does not skip the others."""
    from concordia.log import LogError, StateDirectory  # NumPy would slow the other commands
    from concordia.log.directory import LOG_NAME

    directory = Path(os.path.expanduser(directory))  # noqa: PTH111 (Path.expanduser raises on "~name")
    if directory.name == LOG_NAME:
        directory = directory.parent
    try:
        budget = Settings.load(os.environ).state_budget
        candidates = [directory, *sorted(directory.iterdir())]
    except (SettingError, OSError) as error:
        print_message(str(error))
        raise typer.Exit(1) from None
    found = [each for each in candidates if os.access(each / LOG_NAME, os.F_OK)]
    if not found:
        print_message(
            f"{str(directory)!r} holds no named state: no {LOG_NAME} is in it or its subdirectories"
        )
    failed = not found
    for path in found:
        try:
            with StateDirectory(path, write=write, budget=budget) as state:
                callback(state, state.manifest)  # a newer format is refused before any change
        except (LogError, OSError) as error:
            print_message(f"{path}: {error}")
            failed = True
    if failed:
        raise typer.Exit(1)


def _create_progress_bar(label: str) -> Progress:
    console = Console(stderr=True)
    columns = TextColumn(label), BarColumn(), DownloadColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _print_result(state: "StateDirectory", message: str) -> None:
    print(f"{escape_unprintable(str(state.path))}: {message}")


@app.command("inspect")
def inspect_logs(
    directory: DirectoryArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line a log.")] = False,
) -> None:
    """Show the last checkpoint: its regions, its metadata and the storage that it holds."""

    def print_log(state: "StateDirectory", manifest: "Manifest") -> None:
        log = state.log
        if as_json:
            summary = {
                "path": str(state.path),
                "checkpoint": log.committed,
                "live_bytes": log.live,
                "held_bytes": log.size,
                "regions": [asdict(entry) for entry in manifest.regions.values()],
                "meta": manifest.meta,
            }
            print(json.dumps(summary))
        elif manifest.meta is None:
            _print_result(state, "no checkpoint yet")
        else:
            sizes = f"{decimal(log.live)} live, {decimal(log.size)} held"
            _print_result(state, f"checkpoint {log.committed}, {sizes}")
            report.create_console().print(report.format_checkpoint(manifest))

    _for_each_log(directory, print_log)


@app.command("verify")
def verify_logs(directory: DirectoryArgument) -> None:
    """Check every record and page of the last checkpoint. Nothing is changed."""

    def verify_log(state: "StateDirectory", manifest: "Manifest") -> None:
        log, regions = state.log, manifest.regions
        with _create_progress_bar("Verifying") as progress:
            task = progress.add_task("", total=log.live)
            log.verify(lambda size: progress.advance(task, size))
        summary = (
            f"checkpoint {log.committed}, regions: {len(regions)}, {decimal(log.live)} checked"
        )
        _print_result(state, f"sound ({summary})")

    _for_each_log(directory, verify_log)


@app.command("compact")
def compact_logs(directory: DirectoryArgument) -> None:
    """Give back the storage that the last checkpoint does not need. It is safe to interrupt."""

    def compact_log(state: "StateDirectory", _: "Manifest") -> None:
        before = state.log.size
        log = state.get_writer()
        with _create_progress_bar("Compacting") as progress:
            task = progress.add_task("", total=before - log.live)
            while log.compact(thorough=True):
                progress.update(task, completed=max(0, before - log.size))
        _print_result(
            state, f"{decimal(before)} before, {decimal(log.size)} now, {decimal(log.live)} live"
        )

    _for_each_log(directory, compact_log, write=True)
