"""Generates docs/chart.svg and the end of docs/benchmarks.md from docs/benchmarks.json.

Usage: python -m tools.benchmark.publish [RESULTS_JSON]

The suites in RESULTS_JSON first replace those in docs/benchmarks.json.
"""

import math
import sys
from html import escape
from pathlib import Path

from tools.benchmark.results import SuiteResult, read_results, write_results

RESULTS_PATH, PAGE_PATH, CHART_PATH = (
    Path(__file__).parents[2] / "docs" / name
    for name in ("benchmarks.json", "benchmarks.md", "chart.svg")
)
MARKER = "<!-- generated from benchmarks.json -->\n"
DEFAULT_HARDWARE = "H100 80GB, driver 580.178"  # the page's introduction names it
TITLES = {"small": "A 0.6B model", "large": "An 8B model"}
_WIDTH, _AXIS_START, _AXIS_END, _ROW_HEIGHT = 860, 250, 730, 32  # pixels


def render_page(page: str, results: dict[str, SuiteResult]) -> str:
    lines = [page.partition(MARKER)[0] + MARKER]
    for name, suite in results.items():
        heading = f"## {TITLES[name]}\n\n`{name}`: " if name in TITLES else f"## `{name}`\n\n"
        hardware = "" if suite.hardware == DEFAULT_HARDWARE else f" Hardware: {suite.hardware}."
        rows = "".join(f"{each.name} | {each.describe()}\n" for each in suite.figures)
        lines.append(f"{heading}{suite.method}{hardware}\n\nfigure | measured\n---|---\n{rows}")
    return "\n".join(lines)


def format_seconds(seconds: float) -> str:
    seconds = float(f"{seconds:.2g}")
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:g} {unit}"


def render_chart(results: dict[str, SuiteResult]) -> str:
    """Each comparison is a row with two points on a logarithmic axis."""
    rows = [f.comparison for suite in results.values() for f in suite.figures if f.comparison]
    powers = [math.log10(each) for row in rows for each in (row.seconds, row.baseline_seconds)]
    min_power, max_power, bottom = min(powers), max(powers), _ROW_HEIGHT * (len(rows) + 1)

    def get_x(seconds: float) -> int:
        fraction = (math.log10(seconds) - min_power) / (max_power - min_power)
        return round(_AXIS_START + fraction * (_AXIS_END - _AXIS_START))

    def add_text(x: int, y: int, text: str, anchor: str = "start", color: str = "black") -> None:
        attributes = f'x="{x}" y="{y + 4}" text-anchor="{anchor}" fill="{color}"'
        elements.append(f"<text {attributes}>{escape(text)}</text>")

    elements = ['<rect width="100%" height="100%" fill="white"/>']
    add_text(10, 14, "Concordia, in green, beside its baseline in the same run")
    for power in range(math.floor(min_power), math.floor(max_power) + 1):
        x = get_x(10.0**power)
        elements.append(f'<path d="M{x} 30V{bottom}" stroke="#f0f0f0"/>')
        add_text(x, bottom + 12, format_seconds(10.0**power), "middle")
    for index, row in enumerate(rows):
        y, x, baseline_x = 48 + _ROW_HEIGHT * index, get_x(row.seconds), get_x(row.baseline_seconds)
        add_text(10, y, row.task)
        elements.append(f'<path d="M{x} {y}H{baseline_x}" stroke="#d0d0d0" stroke-width="2"/>')
        baseline_label = f"{format_seconds(row.baseline_seconds)}, {row.baseline}"
        points = (
            (x, format_seconds(row.seconds), "#0b6e4f"),
            (baseline_x, baseline_label, "#767676"),
        )
        for (center, label, color), side in zip(sorted(points), (-1, 1), strict=True):
            elements.append(f'<circle cx="{center}" cy="{y}" r="4" fill="{color}"/>')
            add_text(center + 8 * side, y, label, "end" if side < 0 else "start", color)
    header = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 26}"'
    return "\n".join([f'{header} font-family="sans-serif" font-size="12">', *elements, "</svg>\n"])


def main() -> None:
    results = read_results(RESULTS_PATH)
    if sys.argv[1:]:
        results |= read_results(Path(sys.argv[1]))
    if failed_names := [name for name, suite in results.items() if suite.error]:
        sys.exit(f"suites that ended with an error cannot be published: {failed_names}")
    write_results(RESULTS_PATH, results)
    PAGE_PATH.write_text(render_page(PAGE_PATH.read_text(), results))
    CHART_PATH.write_text(render_chart(results))


if __name__ == "__main__":
    main()
