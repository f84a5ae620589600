import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT


def test_decoder_survives_sigkill_of_two_of_four_ranks():
    command = [sys.executable, ROOT / "examples/parity_decoder.py"]
    runs = [
        subprocess.Popen([*command, *extra], stdout=subprocess.PIPE)
        for extra in ([], ["--kill", "0", "2"])
    ]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    baseline, killed = map(json.loads, outputs)
    assert killed["tokens"] == baseline["tokens"]
    assert killed["logits"] == pytest.approx(baseline["logits"], abs=1e-4)
    assert baseline["recoveries"] == []
    (recovery,) = killed["recoveries"]
    assert recovery["intact"] == []
    # The last chunk may have been on its way to a killed rank's log.
    assert recovery["rebuilt"][:13] == list(range(13))
