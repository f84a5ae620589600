"""Makes the adapters' KVPool run jit_handlers/kv_rows.cu on the host, over CPU tensors."""

import ctypes
import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from concordia_retry import shim

SOURCES = Path(__file__).parents[2] / "jit_handlers"  # vLLM's environment cannot import it
HARNESS = Path(__file__).with_name("kv_rows_harness.hpp")


@cache
def compile_for_host(macros_json):
    definitions = [f"-D{name}={value}" for name, value in json.loads(macros_json).items()]
    # The fortified longjmp rejects a jump to another stack.
    options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", f"-I{SOURCES}"]
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory, f"kv_rows{compile_for_host.cache_info().misses}.so")
        command = ["c++", *options, *definitions, "-xc++", HARNESS, "-o", path]
        subprocess.run(command, check=True)
        return ctypes.CDLL(path)


def install_host_driver(monkeypatch, should_launch=lambda: True):
    """`should_launch` is called before each launch, which is dropped if it returns false."""
    libraries = []

    def compile_kv_handler(macros_json):
        libraries.append(compile_for_host(macros_json))
        return b"cubin"

    def get_driver_function(name):
        function = libraries[-1][name]

        def call_function(*arguments):
            if name != "cuLaunchKernel" or should_launch():
                assert function(*arguments) == 0

        return call_function

    monkeypatch.setattr(shim, "compile_kv_handler", compile_kv_handler)
    monkeypatch.setattr(shim, "get_driver_function", get_driver_function)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
