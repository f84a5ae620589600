"""Ordinary GPU programs that know nothing of Concordia.

Each does one step for each line on stdin, and replies with one line: a digest of state that it
carries on the GPU from step to step. The line holds the number of the round, so that a program can
defer a call until after a recovery.
"""

import hashlib
import os
import sys

import numpy as np

# Products of such matrices are exact in float32 and TF32, whichever algorithm a library picks.
SIZE, MODULUS = 256, 251


def create_matrix(seed):
    return np.random.default_rng(seed).integers(MODULUS, size=(SIZE, SIZE)).astype(np.float32)


def serve(set_up):
    """`set_up` returns the step: a function from the round to an object that holds bytes."""
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # libraries print too
        step = set_up()
        for line in sys.stdin:
            print(hashlib.sha256(step(int(line))).hexdigest()[:16], file=replies, flush=True)
