"""A GPU test edits these source lines, so a refactoring must keep its table current."""

from tests.gpu.equality import UNVERIFIED, WITHOUT_SCRUBBING
from tools.harness import ROOT


def test_each_mutated_line_exists_once():
    for path, line, _ in *UNVERIFIED.values(), WITHOUT_SCRUBBING:
        assert (ROOT / path).read_text().count(line) == 1, path
