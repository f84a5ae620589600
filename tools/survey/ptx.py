"""Rewrites every .ptx file under some directories, and assembles the results. Needs no GPU.

Usage: python -m tools.survey.ptx DIRECTORY...
"""

import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path

from ptx_rewriter import CheckpointError, PtxError, checkpointable, instrument, parse

PTXAS = str(distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/ptxas"))
CONTROL_ADDRESS = 0x7F00_0000_0000
OLDEST_ARCHITECTURE = 75  # that ptxas 13 compiles for


def get_ptxas_error(ptx: bytes) -> str:
    """ptxas's error for a module, or an empty string if it assembles."""
    target = re.search(rb"^\s*\.target\s+(sm_(\d+)\w*)", ptx, re.MULTILINE)
    is_supported = target and int(target[2]) >= OLDEST_ARCHITECTURE
    architecture = target[1].decode() if target and is_supported else "sm_90"
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "in.ptx").write_bytes(ptx)
        command = [PTXAS, "-O0", "-c", "-arch", architecture, "in.ptx"]
        result = subprocess.run(command, cwd=directory, capture_output=True)
    return ascii(result.stderr[:300]) if result.returncode else ""


def check_file(source: bytes, counts: Counter[str]) -> list[str]:
    """Adds one file to the counts, and returns its problems."""
    is_accepted = not get_ptxas_error(source)
    counts["files"] += 1
    counts["files that ptxas accepts"] += is_accepted
    try:
        if bytes(parse(source)) != source:
            return ["it does not round-trip"]
    except PtxError as error:
        return [str(error)] if is_accepted else []
    counts["files printed back byte for byte"] += 1
    start = time.process_time_ns()
    hooked = instrument(source, CONTROL_ADDRESS)
    counts["nanoseconds"] += time.process_time_ns() - start
    counts["bytes"] += len(source)
    if not is_accepted:
        return []

    problems = [get_ptxas_error(hooked.ptx.encode())]
    counts["files that ptxas accepts with hooks"] += not problems[0]
    for kernel in hooked.kernels:
        counts["kernels"] += 1
        counts["kernels hooked"] += bool(kernel.sites)
        counts["kernels with no site declined"] += not kernel.declined
        counts.update(f"sites: {site.kind}" for site in kernel.sites)
        counts.update(f"sites declined: {site.declined}" for site in kernel.declined)
    with_barriers = [k for k in hooked.kernels if any(s.kind == "barrier" for s in k.sites)]
    for kernel in with_barriers[:3]:  # each attempt assembles the whole module again
        counts["checkpoints tried"] += 1
        try:
            problems.append(get_ptxas_error(checkpointable(source, kernel.name).ptx.encode()))
            counts["checkpoints generated and assembled"] += not problems[-1]
        except CheckpointError:
            counts["checkpoints refused"] += 1
    return [problem for problem in problems if problem]


def main(directories: list[str]) -> int:
    paths = sorted(path for directory in directories for path in Path(directory).rglob("*.ptx"))
    if not paths:
        sys.exit(f"No .ptx files found. {__doc__}")
    counts: Counter[str] = Counter()
    failures = 0
    # Files with the same contents count once.
    for source, path in {path.read_bytes(): path for path in paths}.items():
        for problem in check_file(source, counts):
            failures += 1
            print(f"FAILED {str(path)!a}: {problem}", flush=True)
    speed = 1000 * counts.pop("bytes", 0) / counts.pop("nanoseconds", 1)
    for name, count in sorted(counts.items()):
        print(f"{count:7} {name}")
    print(f"{speed:7.1f} MB/s of CPU time to parse, hook and print")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
