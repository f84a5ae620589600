"""Runs benchmark suites, prints each figure as it is measured, and adds them to results.json.

The exit status is 1 after a wrong result or a crash. A missed goal is only reported.
"""

import argparse
import importlib
import signal
import subprocess
import sys
import traceback
from pathlib import Path

from tools.benchmark.results import SuiteResult, read_results, write_results
from tools.harness import Harness, print_progress
from tools.machine import describe_cpu, describe_gpu

GPU_SUITES = (
    *("small", "large", "suspend", "faults", "calls", "startup"),
    *("session", "parity", "kv", "hooks", "ptx", "sass", "nccl", "programs"),
)
VLLM_SUITES = (
    *("step_retry:0.6B", "step_retry:8B", "engine_restart:0.6B"),
    *("tensor_parallel:4-layer", "tensor_parallel:0.6B", "kv_parity:8B"),
)
REPLAY_SUITES = ("exact_replay:transformers", "exact_replay:llama", "exact_replay:vllm")
CPU_SUITES = ("session_host", "parity_host", "integrations", "engine_restart:cpu")
SUITE_TIMEOUT = 1800  # seconds


def run_suite(name: str, output_directory: Path) -> SuiteResult:
    module_name, *arguments = name.split(":")
    module = importlib.import_module(f"tools.benchmark.{module_name}")
    hardware = describe_cpu() if name in CPU_SUITES else describe_gpu()
    result = SuiteResult(hardware, " ".join((module.__doc__ or "").split()))
    try:
        with Harness(output_directory / name.replace(":", "-")) as harness:
            for figure in module.measure(harness, *arguments):
                result.figures.append(figure)
                print_progress(f"{name}: {figure.name}: {figure.describe()}")
    except Exception as error:
        traceback.print_exc()
        result.error = repr(error)
    results_path = output_directory / "results.json"
    earlier_results = read_results(results_path) if results_path.exists() else {}
    write_results(results_path, earlier_results | {name: result})
    return result


def main() -> int:
    optional_names = (*VLLM_SUITES, *REPLAY_SUITES, *CPU_SUITES)
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"default: {' '.join(GPU_SUITES)}; also {' '.join(optional_names)}",
    )
    parser.add_argument("--output-directory", type=Path, default=Path("build/benchmark"))
    options = parser.parse_args()
    if unknown_names := set(options.suites) - {*GPU_SUITES, *optional_names}:
        parser.error(f"unknown suites: {', '.join(sorted(unknown_names))}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the harness cleans up
    if len(options.suites) == 1:
        return bool(run_suite(options.suites[0], options.output_directory).error)
    # Each suite gets a process of its own, so that it leaves nothing on the GPU.
    command = ["timeout", "--foreground", "--kill-after=30", str(SUITE_TIMEOUT), sys.executable]
    command += ["-m", "tools.benchmark", f"--output-directory={options.output_directory}"]
    failed = [name for name in options.suites or GPU_SUITES if subprocess.call([*command, name])]
    if failed:
        print_progress(f"suites with a wrong result or a crash: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
