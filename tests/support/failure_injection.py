"""Makes one function of the supervisor or the engine fail; see programs/failing_supervisor.py."""

import shutil

from tests.conftest import ROOT


def prepare_failure(directory, function):
    """Returns a path, and an environment in which `function` raises while that path exists."""
    shutil.copy(ROOT / "tests/programs/failing_supervisor.py", directory / "sitecustomize.py")
    trigger = directory / "trigger"
    return trigger, {
        "PYTHONPATH": f"{directory}:{ROOT}",
        "FAILING_FUNCTION": f"concordia.{function}",
        "FAILURE_TRIGGER": str(trigger),
    }
