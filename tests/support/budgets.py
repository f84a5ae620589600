"""Settings and random faults for the tests of the host memory budget."""

import os
import random

MIB = 1 << 20
SEEDS = range(int(os.environ.get("SEED_COUNT", 2)))
SETUP = "cuda.start(); a = buffer(1000)"
ADAPTIVE = {"CONCORDIA_INTERVAL": "adaptive"}
LONG_INTERVAL = {"CONCORDIA_INTERVAL": "1h"}
# The journal's limit is half of this.
LARGE_BUDGET = {"CONCORDIA_LOG_BUDGET": "4GiB"}
SMALL_BUDGET = {"CONCORDIA_LOG_BUDGET": "512MiB"}

# `maybe_fault` faults at the calls whose indices are in `fault_indices`. It queues at most two
# faults: a third would fail both replays, like a fault that repeats.
DEFINE_MAYBE_FAULT = """
    import itertools
    call_indices, fault_indices, fault_lock = itertools.count(), {}, threading.Lock()
    def maybe_fault(address=0, size=0, stream=0):
        if next(call_indices) in fault_indices:
            with fault_lock:
                if sum(not flag.value for flag in flags) < 2:
                    fault(address, size, stream)
"""


def schedule_faults(pair, seed, call_count, fault_count):
    fault_indices = random.Random(seed).sample(range(call_count), fault_count)
    pair.assert_same_result(DEFINE_MAYBE_FAULT.format(fault_indices))


def assert_always_protected(pair):
    pair.protected.wait_for("recovered")
    assert not pair.protected.events("gap", "refused", "unprotected")
