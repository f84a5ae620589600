"""Queries about the host and its GPU."""

import ctypes
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path


def _query_gpu(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits", "--id=0"]
    return subprocess.check_output(command, text=True).strip()


def describe_gpu() -> str:
    description = _query_gpu("name,driver_version").replace(", ", ", driver ")
    return description.removeprefix("NVIDIA ").replace(" HBM3", "")


def count_gpus() -> int:
    source = "from jit_handlers.device import *; cu.cuInit(0); print(check(cu.cuDeviceGetCount()))"
    return int(subprocess.check_output([sys.executable, "-c", source]))


def describe_cpu() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {models[0] if models else os.uname().machine}"


def get_used_gpu_mib() -> int:
    return int(_query_gpu("memory.used"))


def get_host_usage(pid: int) -> dict[str, float]:
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    return {
        "threads": int(status["Threads"]),
        "descriptors": len(list(Path(f"/proc/{pid}/fd").iterdir())),
        "host_mib": (int(status["RssAnon"]) + int(status["RssShmem"])) / 1024,
        "address_gib": int(status["VmSize"]) / 2**20,
    }


def measure_seconds(action: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def warm_up_page_cache() -> None:
    """Otherwise the first PyTorch program whose start is timed reads its libraries from disk."""
    code = "import torch, transformers.models.qwen3.modeling_qwen3\n"
    code += "x = torch.ones(64, 64, dtype=torch.bfloat16, device='cuda'); (x @ x).sum().item()"
    subprocess.run([sys.executable, "-c", code], check=True)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def find_driver_library() -> str:
    """The path that the loader uses. The linker searches other directories."""
    ctypes.CDLL("libcuda.so.1")
    return next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda." in word)
