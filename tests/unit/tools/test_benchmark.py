"""The benchmark's command, and the documents that are generated from its results."""

import sys
from types import SimpleNamespace

import pytest

from tools.benchmark import __main__ as command
from tools.benchmark import publish
from tools.benchmark.results import Figure, read_results

MISSED = Figure("speed", "2 s", "1 s", False)


def test_the_page_and_the_chart_match_the_json():
    results, page = read_results(publish.RESULTS_PATH), publish.PAGE_PATH.read_text()
    assert page == publish.render_page(page, results), "run python -m tools.benchmark.publish"
    assert publish.CHART_PATH.read_text() == publish.render_chart(results)


@pytest.mark.parametrize("is_correct", [True, False])
def test_only_a_wrong_result_fails_and_figures_are_kept(tmp_path, monkeypatch, is_correct):
    def measure(harness):
        yield MISSED
        assert is_correct

    suite = SimpleNamespace(measure=measure, __doc__="The method.")
    monkeypatch.setitem(sys.modules, "tools.benchmark.session_host", suite)
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["", "session_host", f"--output-directory={tmp_path}"])
    assert command.main() == (0 if is_correct else 1)
    result = read_results(tmp_path / "results.json")["session_host"]
    assert (result.figures, result.error is None) == ([MISSED], is_correct)
    if not is_correct:
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "results.json")])
        with pytest.raises(SystemExit, match="cannot be published"):
            publish.main()
