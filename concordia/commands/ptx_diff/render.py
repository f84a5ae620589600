"""Formats a preview as text or JSON. Markup and control characters in the input are escaped."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from concordia.commands.ptx_diff.preview import Kernel, Listing, Preview
from concordia.events import escape_unprintable

_CONTEXT_LINES = 2
_COLOURS = {" ": "", "-": "red", "+": "green"}


def format_json(preview: Preview) -> dict[str, Any]:
    module = preview.module
    return {
        "form": module.form,
        "arch": module.arch,
        "offset": module.offset,
        "notes": preview.notes,
        "kernels": [
            {name: value for name, value in vars(kernel).items() if name != "listings"}
            for kernel in preview.kernels
        ],
    }


def format_text(preview: Preview) -> Iterator[Text]:
    """The module's heading, then each of its kernels."""
    module = preview.module
    location = f" at {module.offset:#x}" if module.entry else ""
    heading = _format_line(f"{module.form} for sm_{module.arch}{location}", "bold magenta")
    yield Text().join(
        [heading, *(_format_line(f"note: {note}", "yellow") for note in preview.notes)]
    )
    for kernel in preview.kernels:
        diffs = (line for listing in kernel.listings for line in _format_diff(listing))
        yield Text().join([*_format_summary(kernel), *diffs])


def format_totals(counts: Counter[str]) -> Text:
    return Text(", ".join(f"{name}: {count:,}" for name, count in counts.items()), "bold")


def _format_line(text: str, style: str = "") -> Text:
    return Text.assemble((escape_unprintable(text.expandtabs(4).rstrip()), style), "\n")


def _format_summary(kernel: Kernel) -> Iterator[Text]:
    def format_site(site: dict[str, Any]) -> str:
        if "offset" in site:
            return f"{site['kind']} at {site['offset']:#06x}"
        function_suffix = "" if site["function"] == kernel.name else f" in {site['function']}"
        return f"{site['kind']} at line {site['line']}{function_suffix}"

    before, after = (count or "?" for count in (kernel.registers_before, kernel.registers_after))
    yield _format_line(f"kernel {kernel.name}", "bold")
    yield _format_line(f"  registers: {before} before, {after} after")
    yield _format_line(f"  hooked: {', '.join(map(format_site, kernel.sites)) or 'nothing'}")
    for site in kernel.declined:
        yield _format_line(f"  declined: {format_site(site)}: {site['declined']}", "yellow")


def _format_diff(listing: Listing) -> Iterator[Text]:
    context_indices = {
        index + distance
        for index in listing.replaced
        for distance in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
    }
    shown_indices = {index for index in context_indices if 0 <= index < len(listing.lines)}
    for index in sorted(shown_indices):
        line = listing.lines[index]
        if index - 1 not in shown_indices:
            yield _format_line(f"@@ {listing.function} @@", "cyan")
        for sign, (location, text) in _add_diff_signs(line, listing.replaced.get(index, [line])):
            yield _format_line(f"{sign} {location:>7}  {text.expandtabs(4)}", _COLOURS[sign])


def _add_diff_signs(
    old: tuple[str, str], new: list[tuple[str, str]]
) -> list[tuple[str, tuple[str, str]]]:
    """Marks the line `old` as unchanged if the hook is entirely before it or after it."""
    added = [("+", line) for line in new]
    for end in (0, -1):
        if new[end][1].strip() == old[1].strip():
            added[end] = " ", old
            return added
    return [("-", old), *added]
