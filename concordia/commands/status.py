"""`concordia status`, with and without --watch."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple

from rich.console import Group
from rich.live import Live
from rich.text import Text

from concordia import control
from concordia.commands import report
from concordia.errors import RequestRejectedError
from concordia.events import escape_unprintable, print_message

_REFRESH_SECONDS = 1.0


class StatusReport(NamedTuple):
    found: list[tuple[control.Client, control.Status]]
    errors: list[str]  # a message for each concordia-run that did not answer

    def __rich__(self) -> Group:
        if self.found:
            return Group(report.format_status_table([process for _, process in self.found]))
        if self.errors:
            return Group()
        return Group(Text("None of your processes is using a GPU under concordia-run."))


def collect_status() -> StatusReport:
    result = StatusReport([], [])
    for client in control.discover():
        try:
            result.found.extend((client, process) for process in client.get_status())
        except RequestRejectedError as error:
            result.errors.append(str(error))
    return result


def show_status(as_json: bool, indent: int | None = 2) -> bool:
    """Returns whether every concordia-run answered."""
    status_report = collect_status()
    for error in status_report.errors:
        print_message(error)
    if as_json:
        print(
            json.dumps([asdict(process) for _, process in status_report.found], indent=indent),
            flush=True,
        )
    else:
        report.create_console().print(status_report)
    return not status_report.errors


def watch_status(as_json: bool) -> None:
    """Until Ctrl-C. A terminal's table is drawn in place, and any other output is appended to."""
    console = report.create_console()
    with suppress(KeyboardInterrupt):
        while as_json or not console.is_interactive:
            show_status(as_json, indent=None)
            time.sleep(_REFRESH_SECONDS)
        with Live(console=console, auto_refresh=False) as screen:
            while True:
                status_report = collect_status()
                errors = (Text(escape_unprintable(each), "red") for each in status_report.errors)
                screen.update(Group(status_report, *errors), refresh=True)
                time.sleep(_REFRESH_SECONDS)
