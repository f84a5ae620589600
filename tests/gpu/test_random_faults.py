"""Programs give their plain digests across faults at random moments, with the default settings.

The moments start when the program creates its context, and no fault waits for protection. `-rP`
shows each program's protected share of the time after its first step.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from concordia.errors import RequestRejectedError
from tools.benchmark.programs import (
    PROGRAMS,
    compute_status_share,
    find_missing_requirement,
    run_step,
    start_program,
)

FAULT_COUNT = 10
START_UP_SECONDS, RUN_SECONDS, STEP_INTERVAL = 2, 20, 0.02
MIN_PROTECTED_SHARE = 0.99


def inject_faults(process, generator):
    """Returns the reason of each rejection: a real fault at that moment would have been fatal."""
    moments = [generator.uniform(0, START_UP_SECONDS)]
    moments += [generator.uniform(0, RUN_SECONDS) for _ in range(FAULT_COUNT - 1)]
    process.get_status()  # it waits for the program's context
    client, start_time, rejections = process.get_client(), time.monotonic(), []
    for moment in sorted(moments):
        time.sleep(max(0, start_time + moment - time.monotonic()))
        try:
            client.inject(generator.choice(client.get_status()).pid)
        except RequestRejectedError as error:
            rejections.append(f"at {moment:.2f} s: {error}")
    return rejections


@pytest.mark.parametrize(("program", "mode"), PROGRAMS)
def test_digests_are_equal_and_the_program_stays_protected(harness, program, mode):
    if requirement := find_missing_requirement(program, mode):
        pytest.skip(f"it needs {requirement}")
    protected = start_program(harness, program, mode, is_protected=True)
    with ThreadPoolExecutor(1) as pool:
        injection = pool.submit(inject_faults, protected, random.Random(f"{program} {mode}"))
        digests = [run_step(protected)]
        initial_status = protected.get_status()
        while not injection.done():
            time.sleep(STEP_INTERVAL)
            digests.append(run_step(protected))
    digests += [run_step(protected) for _ in range(2)]
    share = compute_status_share(initial_status, protected.get_status())
    print(f"{program} {mode}: protected {share:.2%} of the time, over {len(digests)} steps")
    protected.finish()

    baseline = start_program(harness, program, mode, is_protected=False)
    assert digests == [run_step(baseline) for _ in digests]
    assert len(set(digests)) == len(digests), "the program's state has stopped changing"
    assert not protected.read_events("refused", "unprotected")
    rejections = injection.result()
    assert len(protected.read_events("recovered")) >= FAULT_COUNT - len(rejections)
    assert not rejections
    assert share >= MIN_PROTECTED_SHARE
