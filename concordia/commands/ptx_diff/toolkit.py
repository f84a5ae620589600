"""NVIDIA's ptxas and nvdisasm, which need no GPU. The command's output is reduced without them."""

import json
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from cuda.pathfinder import find_nvidia_binary_utility

from sass_patch.cubin import Cubin
from sass_patch.kernels import read_kernels

_WHEELS = {"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}
_MAX_ARGUMENT_BYTES = 100_000  # Linux allows 128 KiB


class ToolError(Exception):
    """A tool is missing, or has failed."""


def count_registers(ptx: bytes, target: str) -> dict[str, int]:
    """Returns each kernel's register count when `ptx` is assembled for `target`."""
    cubin = _run_tool("ptxas", ptx, f"--gpu-name={target}", "--output-file=output")
    return {kernel.name: kernel.registers for kernel in read_kernels(Cubin(cubin))}


def disassemble(cubin: bytes, symbols: Iterable[int]) -> dict[str, list[str]]:
    """The instructions by function name. The result includes at least the functions `symbols`."""
    index_list = ",".join(map(str, symbols))
    filter_options = (
        [f"--cuda-function-index={index_list}"] if len(index_list) < _MAX_ARGUMENT_BYTES else []
    )
    _, functions = json.loads(_run_tool("nvdisasm", cubin, "--emit-json", *filter_options))
    return {
        function["function-name"]: list(map(_format_instruction, function["sass-instructions"]))
        for function in functions
    }


def _format_instruction(instruction: dict[str, str]) -> str:
    guard, operands = instruction.get("predicate", ""), instruction.get("operands", "")
    if guard == "PR":  # nvdisasm takes the second operand of P2R for a guard
        guard, operands = "", operands.replace(",", ",PR,", 1)
    return f"{guard} {instruction['opcode']} {operands}".strip()


def _run_tool(tool: str, data: bytes, *options: str) -> bytes:
    """Runs a tool on a file of `data`. Returns what it printed, or wrote to the file `output`."""
    program = find_nvidia_binary_utility(tool)
    if not program:
        raise ToolError(f"{tool} is not installed (pip install {_WHEELS[tool]})")
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "input"), Path(directory, "output")
        source.write_bytes(data)
        with output.open("wb") as stdout:
            result = subprocess.run(
                [program, *options, source.name],
                cwd=directory,
                stdout=stdout,
                stderr=subprocess.PIPE,
            )
        if result.returncode:
            lines = result.stderr.decode(errors="replace").splitlines()
            errors = (line for line in lines if "error" in line or "fatal" in line)
            raise ToolError(next(errors, f"{tool} exited with status {result.returncode}"))
        return output.read_bytes()
