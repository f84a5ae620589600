"""Tries each driver behaviour that Concordia relies on, and says what to do about any that fails.

A probe can crash or hang a process, so each runs in its own: see probes.py.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import Literal

from rich.console import Group
from rich.padding import Padding
from rich.text import Text

from concordia.events import escape_unprintable
from concordia.scratch import get_scratch_root

PROBE_TIMEOUT = 60.0
NOT_APPLICABLE = 77  # the exit status of a probe for hardware or a library that is absent
SPARE_ORDINAL = 1  # for a process on GPU 0
RANK_SPARE_ORDINAL = 2  # for a job on GPUs 0 and 1

_RUN = [sys.executable, "-P", "-m", "concordia.commands.run", "--incident-dir=none"]
_COLOURS = {"ok": "green", "FAILED": "red", "skipped": "yellow"}
_EXCERPT_LINES = 5


@dataclass(frozen=True)
class Check:
    probe: str
    title: str
    advice: str
    dependencies: tuple[str, ...] = ("driver",)
    prefix: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Finding:
    check: Check
    outcome: Literal["ok", "FAILED", "skipped"]
    detail: list[str]

    def __rich__(self) -> Group:
        heading = Text.assemble((f"{self.outcome:9}", _COLOURS[self.outcome]), self.check.title)
        advice = [self.check.advice] if self.outcome == "FAILED" else []
        lines = [Text(escape_unprintable(line)) for line in self.detail + advice]
        return Group(heading, *(Padding.indent(line, 9) for line in lines))


CHECKS = [
    Check(
        "driver",
        "NVIDIA's driver loads and has a GPU",
        "See that nvidia-smi lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it. Start a "
        "container with --gpus all. Without a GPU, --restart and named state still work.",
        dependencies=(),
    ),
    Check(
        "compute_mode",
        "Several processes may use the GPU",
        "Checkpoints are taken by a second process. As root, run: nvidia-smi -c DEFAULT",
    ),
    Check(
        "shared_memory",
        "GPU memory can be exported and mapped again",
        "Free some GPU memory if it is full. Otherwise this GPU or its virtualisation lacks CUDA's "
        "virtual memory management, and programs on it cannot be protected.",
    ),
    Check(
        "stream_values",
        "A stream can wait for a value and write one",
        "Checkpoints pause a program this way. Update the driver.",
    ),
    Check(
        "worker",
        "NVRTC builds the engine's worker, and it runs",
        "The nvidia-cuda-nvrtc package must know this GPU and be no newer than the CUDA version "
        "that nvidia-smi shows. Update the driver, or install an NVRTC that matches it.",
    ),
    Check(
        "checkpoint",
        "concordia-run protects a program",
        "The lines above give the reason. Protection needs free GPU memory and free host memory.",
        dependencies=("compute_mode", "shared_memory", "stream_values", "worker"),
        prefix=[*_RUN, "--"],
    ),
    Check(
        "second_instance",
        "A second driver instance starts after a real fault",
        "Recovery loads a copy of libcuda through /proc/self/fd, so /proc must be mounted and the "
        "security policy must let a memfd be executed. If so, try another version of the driver.",
        dependencies=("checkpoint",),
        prefix=[*_RUN, "--no-standby", "--"],
    ),
    Check(
        "standby",
        "A standby instance takes over after a real fault",
        "If the check before this one passed, set CONCORDIA_STANDBY=false: recovery is slower, "
        "but works.",
        dependencies=("checkpoint",),
        prefix=[*_RUN, "--standby", "--"],
    ),
]

_LOCAL_JOB = {"NCCL_SOCKET_IFNAME": "lo"}
_LOCAL_JOB_WITHOUT_NVLS = _LOCAL_JOB | {"NCCL_NVLS_ENABLE": "0"}

# These are reported only on a node that has what they need.
NODE_CHECKS = [
    Check(
        "peer_access",
        "Peer GPUs read exported memory (P2P)",
        "NCCL's P2P transport would fail too. Check the IOMMU and PCI ACS settings, or set "
        "NCCL_P2P_DISABLE=1.",
        dependencies=("shared_memory",),
    ),
    Check(
        "spare_gpu",
        "A program moves to a spare GPU",
        f"Free some memory on GPU {SPARE_ORDINAL} if it is full. Otherwise leave "
        "CONCORDIA_SPARE_DEVICE unset.",
        dependencies=("standby",),
        prefix=[*_RUN, "--spare-device", str(SPARE_ORDINAL), "--"],
    ),
    Check(
        "nccl_job",
        "An NCCL job on all GPUs recovers from two real faults, without NVLS",
        "The lines above give the reason. To find the transport at fault, run this again with "
        "NCCL_P2P_DISABLE=1, and then also NCCL_SHM_DISABLE=1.",
        dependencies=("standby",),
        prefix=[*_RUN, "--"],
        environment=_LOCAL_JOB_WITHOUT_NVLS,
    ),
    Check(
        "nvls",
        "It also recovers with NVLS, so CONCORDIA_NVLS=true can be set",
        "Leave CONCORDIA_NVLS unset, and set NCCL_NVLS_ENABLE=0 for jobs that need protection.",
        dependencies=("nccl_job",),
        prefix=[*_RUN, "--"],
        environment=_LOCAL_JOB | {"CONCORDIA_NVLS": "true", "NCCL_NVLS_ENABLE": "2"},
    ),
    Check(
        "spare_rank",
        "A rank of an NCCL job moves to a spare GPU",
        "Leave CONCORDIA_SPARE_DEVICE unset for NCCL jobs.",
        dependencies=("spare_gpu", "nccl_job"),
        prefix=[*_RUN, "--spare-device", str(RANK_SPARE_ORDINAL), "--"],
        environment=_LOCAL_JOB_WITHOUT_NVLS,
    ),
]


def _run_check(check: Check, timeout: float) -> Finding | None:
    """Returns None if `check` does not apply to this machine."""
    # The machine is examined, not the settings: an events file must not get our faults.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("CONCORDIA_")}
    environment |= check.environment
    # A file, since a process that is stuck in the driver would hold a pipe open.
    with TemporaryFile("w+", errors="replace", dir=get_scratch_root()) as output:
        child = subprocess.Popen(
            [
                *check.prefix,
                sys.executable,
                "-P",
                "-m",
                "concordia.commands.doctor.probes",
                check.probe,
            ],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                child.wait(timeout)
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
        output.seek(0)
        detail = [line.removeprefix("concordia: ") for line in output.read().splitlines()]
    if child.returncode == NOT_APPLICABLE:
        return None
    if child.returncode is None:
        detail.append(f"no answer in {timeout:g} s")
    elif child.returncode < 0:
        detail.append(f"killed by signal {-child.returncode}")
    return Finding(check, "ok" if child.returncode == 0 else "FAILED", detail[-_EXCERPT_LINES:])


def run_checks(timeout: float = PROBE_TIMEOUT) -> Iterator[Finding]:
    """Yields a finding for each check. One is skipped unless its `dependencies` passed.

    A node check that is skipped, or that does not apply, yields nothing.
    """
    passed: set[str] = set()
    for check in [*CHECKS, *NODE_CHECKS]:
        if not passed.issuperset(check.dependencies):
            if check in CHECKS:
                yield Finding(check, "skipped", [])
        elif finding := _run_check(check, timeout):
            if finding.outcome == "ok":
                passed.add(check.probe)
            yield finding
