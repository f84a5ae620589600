"""Waits for a process of a probe that runs under concordia-run. The doctor limits each wait."""

import math
import os
import sys
import time

from concordia import control


def wait_for_status(
    pid: int, *, recovery_count: int = 0, checkpoint_after: float | None = None
) -> control.Client:
    """Waits until `pid` is protected, and returns its supervisor's client.

    It must also have `recovery_count` recoveries, and a checkpoint that is newer than the monotonic
    time `checkpoint_after`. Exits if protection has ended; concordia-run itself prints why.
    """
    while True:
        for client in control.discover(os.getppid()):
            for status in client.get_status():
                if status.state == "unprotected":
                    sys.exit("the program is not protected")
                age = math.inf if status.checkpoint_age is None else status.checkpoint_age
                is_saved = checkpoint_after is None or age < time.monotonic() - checkpoint_after
                is_recovered = status.recoveries >= recovery_count
                if (status.pid, status.state) == (pid, "protected") and is_saved and is_recovered:
                    return client
        time.sleep(0.01)
