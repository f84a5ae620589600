"""Checks that import vLLM. They run in `.venv/vllm`, started by `run_checks`."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT_DIRECTORY = ROOT / ".venv/vllm"


def run_checks(release, *file_names):
    """Runs pytest on `file_names` in this directory with vLLM `release`, and asserts it passes."""
    assert (ENVIRONMENT_DIRECTORY / "installed").exists(), "run `make .venv/vllm/installed`"
    import_paths = [ENVIRONMENT_DIRECTORY / release, ROOT / "concordia/adapters"]
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")
    } | {
        "PYTHONPATH": os.pathsep.join(map(str, import_paths)),
        "PYTHONDONTWRITEBYTECODE": "",  # importing vLLM without bytecode takes 20 s
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_USE_V2_MODEL_RUNNER": "1",
        "CUDA_VISIBLE_DEVICES": "",  # also makes vLLM accept Triton without a driver
    }
    options = ["-q", "--tb=short", "--maxfail=3", "--noconftest", "--config-file", os.devnull]
    result = subprocess.run(
        [
            ENVIRONMENT_DIRECTORY / "bin/python",
            "-m",
            "pytest",
            *options,
            f"--rootdir={ROOT}",
            *map(Path(__file__).with_name, file_names),
        ],
        env=variables,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
