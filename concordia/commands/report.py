"""What `concordia` prints for people. Text from programs is shown as text, never as markup."""

import json
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from concordia.commands.drill import Result
from concordia.control import Status
from concordia.events import describe_event, escape_unprintable

if TYPE_CHECKING:
    from concordia.log import Manifest

_META_EXCERPT = 400
_COLOURS = {
    "protected": "green",
    "recovered": "green",
    "gap": "yellow",
    "suspended": "yellow",
    "fault": "yellow",
    "unprotected": "red",
    "refused": "red",
}


def create_console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def _create_number_column(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def _format_state(name: str) -> Text:
    return Text(escape_unprintable(name), _COLOURS.get(name, ""))


def format_status_table(processes: Sequence[Status]) -> Table:
    table = Table(
        _create_number_column("PID"),
        Column("STATE", overflow="fold"),
        Column("LEVEL", overflow="fold"),
        _create_number_column("CHECKPOINT"),
        _create_number_column("LOG"),
        _create_number_column("RECOVERIES"),
        Column("COMMAND", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for process in processes:
        state = _format_state(process.state)
        if process.reason:
            state.append(f": {escape_unprintable(process.reason)}")
        age = process.checkpoint_age
        table.add_row(
            str(process.pid),
            state,
            Text("" if process.state == "unprotected" else escape_unprintable(process.level)),
            "none" if age is None else f"{age:.2f} s ago",
            decimal(process.log_bytes),
            str(process.recoveries),
            Text(escape_unprintable(process.command)),
        )
    return table


def format_checkpoint(manifest: "Manifest") -> Group:
    table = Table(
        Column("REGION", overflow="fold"),
        "DTYPE",
        "SHAPE",
        _create_number_column("SIZE"),
        box=None,
        pad_edge=False,
    )
    for entry in manifest.regions.values():
        cells = entry.name, entry.dtype, str(list(entry.shape)), decimal(entry.size)
        table.add_row(*(Text(escape_unprintable(cell)) for cell in cells))
    meta = json.dumps(manifest.meta, ensure_ascii=False)
    if len(meta) > _META_EXCERPT:
        meta = f"{meta[:_META_EXCERPT]}... (--json shows it all)"
    return Group(table, Text(f"meta: {escape_unprintable(meta)}"))


def format_timeline(result: Result) -> Table:
    """The second run's events, apart from its routine checkpoints."""
    table = Table(
        _create_number_column("TIME"),
        _create_number_column("PID"),
        Column("EVENT", no_wrap=True),
        Column("", overflow="fold"),
        box=None,
        pad_edge=False,
    )
    for event in result.events:
        match event["event"]:
            case "checkpoint":
                continue
            case "recovered":
                phases = ", ".join(f"{name} {ms:.1f}" for name, ms in event["phases"].items())
                lines = [
                    f"in {event['total_ms']:.1f} ms: {phases}",
                    f"checkpoint {event['checkpoint']}, {decimal(event['restored_bytes'])} "
                    f"restored, calls replayed: {event['replayed']:,}",
                ]
            case _:
                lines = [describe_event(event) or event.get("reason") or ""]
        table.add_row(
            f"{event['time'] - result.start_time:.3f} s",
            str(event["pid"] or ""),
            _format_state(event["event"]),
            Text("\n".join(map(escape_unprintable, lines))),
        )
    table.show_header = table.row_count > 0
    return table


def format_result(result: Result) -> Text:
    if problems := result.list_problems():
        if result.difference and not result.filter_events("refused"):
            problems.append("(Output that varies from run to run, such as a timing, fails too.)")
        return Text.assemble(
            ("FAILED", "bold red"), "\n", "\n".join(map(escape_unprintable, problems))
        )
    times = [event["total_ms"] for event in result.filter_events("recovered")]
    lines = [
        f"Same output ({decimal(result.output_bytes)}) and exit status ({result.status}). "
        f"Faults survived: {len(times)}. Median recovery: {median(times):.0f} ms."
    ]
    if len(times) < result.requested_fault_count:
        count = result.requested_fault_count
        lines.append(f"The program's protected work ended before all {count} could land.")
    if not result.output_bytes:
        lines.append("The command printed nothing, so only its exit status was compared.")
    return Text.assemble(("PASSED", "bold green"), "\n", "\n".join(lines))
