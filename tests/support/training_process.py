"""The process-wide state of a training loop. A test module that imports the fixture gets it."""

import random

import numpy as np
import pytest
import torch

from concordia.integrations.huggingface import training
from concordia.settings import ATTEMPT_VARIABLE

WARNING_FILTERS = pytest.mark.filterwarnings(
    "error:the loop changes", "ignore:the loop in .* had finished", "ignore:resuming the run in"
)


@pytest.fixture(autouse=True)
def isolate_process_state(monkeypatch):
    monkeypatch.delenv(ATTEMPT_VARIABLE, raising=False)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def simulate_restart():
    training._loop_directories.clear()
