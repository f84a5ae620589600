"""The benchmarks' results, and their JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Comparison:
    """One line of the chart."""

    task: str
    seconds: float
    baseline: str
    baseline_seconds: float


@dataclass
class Figure:
    name: str
    measured: str
    goal: str = ""
    is_goal_met: bool = True
    comparison: Comparison | None = None

    def __post_init__(self) -> None:
        self.is_goal_met = bool(self.is_goal_met)  # JSON has no numpy.bool
        if isinstance(self.comparison, dict):
            self.comparison = Comparison(**self.comparison)

    def describe(self) -> str:
        label = "goal" if self.is_goal_met else "**missed** goal"
        return f"{self.measured} ({label} {self.goal})" if self.goal else self.measured


@dataclass
class SuiteResult:
    hardware: str
    method: str
    figures: list[Figure] = field(default_factory=list)
    error: str | None = None  # a wrong result or a crash, so `figures` is incomplete


def read_results(path: Path) -> dict[str, SuiteResult]:
    return {
        name: SuiteResult(**suite | {"figures": [Figure(**each) for each in suite["figures"]]})
        for name, suite in json.loads(path.read_text()).items()
    }


def write_results(path: Path, results: dict[str, SuiteResult]) -> None:
    """One figure to a line, which keeps diffs readable."""

    def format_suite(name: str, suite: SuiteResult) -> str:
        fields = asdict(suite)
        figures = (json.dumps(each, ensure_ascii=False) for each in fields.pop("figures"))
        header = json.dumps(fields, ensure_ascii=False).removesuffix("}")
        return f'"{name}": {header}, "figures": [\n  ' + ",\n  ".join(figures) + "]}"

    path.write_text("{" + ",\n".join(format_suite(*each) for each in results.items()) + "}\n")
