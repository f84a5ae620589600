"""Installed as `sitecustomize`: makes one function of the supervisor or the engine raise.

`FAILING_FUNCTION` is `module:qualified.name`. It raises while the file `FAILURE_TRIGGER` exists.
With `FAILURE_DELAY`, it sleeps for that many seconds instead, and then runs.
"""

import os
import pkgutil
import sys
import time
from pathlib import Path


def install_failure():
    owner_name, _, name = os.environ["FAILING_FUNCTION"].replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, name)

    def fail_if_triggered(*arguments, **keywords):
        if Path(os.environ["FAILURE_TRIGGER"]).exists():
            if "FAILURE_DELAY" not in os.environ:
                raise ZeroDivisionError("injected")
            time.sleep(float(os.environ["FAILURE_DELAY"]))
        return original(*arguments, **keywords)

    setattr(owner, name, fail_if_triggered)


is_for_engine = os.environ["FAILING_FUNCTION"].startswith("concordia.engine.")
if ("concordia.engine" if is_for_engine else "concordia.commands.run") in sys.orig_argv:
    install_failure()
