"""The commands: `concordia-run` and `concordia`."""

import sys

RUN = [sys.executable, "-m", "concordia.commands.run"]  # its script may not be on the PATH
