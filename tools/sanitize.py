"""Runs the fake's tests with the shim built under a sanitizer, and fails on any report.

Arguments that it does not know go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import files
from pathlib import Path

from interpose import LIBRARY
from interpose.build import build

ROOT = Path(__file__).parents[1]
TESTS = (
    *("second_gpu", "stream_calls", "graph_nodes", "address_tables", "nccl_node"),
    *("fake_driver", "recovery", "programs", "operations", "unprotected", "no_harm", "doctor"),
    *("hooked_loads", "pauses", "nccl", "session_handlers", "monitor", "step_retry", "gaps"),
    *("pinned_buffers", "step_retry_ranks", "driver_state", "nccl_tracking", "standby", "linker"),
    *("nccl_start_up", "unloading", "constructors", "transfers", "full_log"),
)
FLAGS = {
    "address": ["-fsanitize=address"],
    "thread": [
        "-fsanitize=thread",
        *("-DARENA=0x550000000000ULL", "-DARENA_BYTES=(1UL<<37)", "-DCHUNK_SPACE_BYTES=(1UL<<36)"),
    ],
}
# One reserves addresses that ThreadSanitizer keeps, and one brings its own sanitizer. It cannot
# follow an exit inside dlopen, or an unloadable clone's locks.
NOT_WITH_THREAD = (
    "test_a_fault_is_late_and_sticky",
    "test_a_program_that_only_probes_for_cuda",
    *("test_a_constructor_may_exit", "test_unloading", "test_a_plugins_logger"),
)
# Python is in the same process, and is neither instrumented nor ours to judge.
OPTIONS = {
    "address": "detect_leaks=0:allocator_may_return_null=1:detect_stack_use_after_return=1",
    "thread": "ignore_noninstrumented_modules=1:report_thread_leaks=0:die_after_fork=0"
    ":report_signal_unsafe=0:allocator_may_return_null=1:atexit_sleep_ms=0",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.sanitize", description=__doc__)
    parser.add_argument("sanitizer", choices=FLAGS)
    options, for_pytest = parser.parse_known_args()
    kind, short = options.sanitizer, f"{options.sanitizer[0]}san"
    runtime = subprocess.check_output(["cc", f"-print-file-name=lib{short}.so"], text=True).strip()
    # A sanitizer wraps dlopen, which then ignores NVRTC's own search path for this library.
    builtins = next(
        str(each.locate())
        for each in files("nvidia-cuda-nvrtc") or ()
        if each.name.startswith("libnvrtc-builtins.so")
    )

    with tempfile.TemporaryDirectory() as scratch:
        tree, reports = Path(scratch, "tree"), Path(scratch, "reports")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*"))
        reports.mkdir()
        build(tree / LIBRARY.relative_to(ROOT), ["-g", "-fno-omit-frame-pointer", *FLAGS[kind]])
        environment = os.environ | {
            "PYTHONPATH": str(tree),
            # Without libstdc++ it finds no __cxa_throw for PyTorch.
            "LD_PRELOAD": f"{runtime}:libstdc++.so.6:{builtins}",
            f"{short.upper()}_OPTIONS": f"{OPTIONS[kind]}:log_path={reports}/report",
        }
        command = [sys.executable, "-m", "pytest"]
        command += [f"tests/integration/test_{name}.py" for name in TESTS]
        if kind == "thread":
            command += ["-k", f"not ({' or '.join(NOT_WITH_THREAD)})"]
            environment["CONCORDIA_UNLOAD_DRIVERS"] = "0"
        command += for_pytest
        status = subprocess.run(command, cwd=tree, env=environment, check=False).returncode
        found = [report.read_text(errors="replace") for report in reports.iterdir()]
    print(*found, f"{len(found)} processes had a report", sep="\n")
    return status or bool(found)


if __name__ == "__main__":
    sys.exit(main())
