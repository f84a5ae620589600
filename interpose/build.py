"""Builds the shim with only a C compiler. `python -m interpose.build` does so in place."""

import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution, distributions
from pathlib import Path
from typing import Literal

from interpose import LIBRARY
from interpose.generate import generate
from interpose.header import read_header

SOURCES = [Path(__file__).parents[1] / package / "shim" for package in ("interpose", "nccl_shim")]
_FORWARDER_SOURCE = Path(__file__).parent / "forwarder" / "forwarder.c"
_CLONE_PATH_PLACEHOLDER = "placeholder-for-the-path-of-a-clone"
_BASE_PATH_PLACEHOLDER = "placeholder-for-the-path-of-its-base"
# dlsym's wrapper relies on -O2 to end in a jump; see api/symbol_lookup.c.
_COMPILE_FLAGS = [
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-D_GNU_SOURCE",
    "-Wall",
    "-Wextra",
    f'-DCLONE_PATH_PLACEHOLDER="{_CLONE_PATH_PLACEHOLDER}"',
    f'-DBASE_PATH_PLACEHOLDER="{_BASE_PATH_PLACEHOLDER}"',
]
_LINK_FLAGS = [
    "-shared",
    "-pthread",
    "-ldl",
    "-Wl,-Bsymbolic-functions",
    "-Wl,-z,defs",
    f"-Wl,-soname,{LIBRARY.name}",
]
_CUDA_13_INCLUDE, _CUDA_12_INCLUDE = "nvidia/cu13/include", "nvidia/cuda_runtime/include"


def get_unpacked_headers(release: Literal["cu12", "oldest", "newest"]) -> Path:
    """The include directory that the Makefile unpacks in the environment: that of CUDA 12.8, or of
    the oldest or newest CUDA 13 release.

    These are outside site-packages, because torch pins the installed nvidia-cuda-runtime.
    """
    include_directory = _CUDA_12_INCLUDE if release == "cu12" else _CUDA_13_INCLUDE
    return Path(sys.prefix, "cuda", release, include_directory)


def get_cuda_headers() -> Path:
    """The Makefile's newest headers if present, else those of the installed CUDA runtime."""
    if (newest := get_unpacked_headers("newest")).is_dir():
        return newest
    for runtime in distributions(name="nvidia-cuda-runtime"):
        return Path(str(runtime.locate_file(_CUDA_13_INCLUDE)))
    return Path(str(distribution("nvidia-cuda-runtime-cu12").locate_file(_CUDA_12_INCLUDE)))


def get_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "cc"))


def get_compile_command(generated_directory: Path, headers: Path) -> list[str]:
    includes = [f"-I{path}" for path in (*SOURCES, generated_directory, headers)]
    return [*get_compiler(), *_COMPILE_FLAGS, *includes]


def _link_forwarder(command: list[str], output_directory: Path) -> None:
    """Links the library that clones/isolated_clone.c embeds. Stubs name its dependencies."""
    link: list[str | Path] = [*command, "-shared", "-nostdlib"]
    names = [LIBRARY.name, _CLONE_PATH_PLACEHOLDER, _BASE_PATH_PLACEHOLDER]
    stubs = [output_directory / f"{name}.stub" for name in names]
    for name, stub in zip(names, stubs, strict=True):
        subprocess.run([*link, f"-Wl,-soname,{name}", "-xc", os.devnull, "-o", stub], check=True)
    inputs: list[str | Path] = [_FORWARDER_SOURCE, "-Wl,--no-as-needed", *stubs]
    subprocess.run([*link, *inputs, "-o", output_directory / "forwarder.so"], check=True)


def compile_objects(output_directory: Path, flags: list[str], headers: Path) -> dict[Path, Path]:
    """Generates and compiles into `output_directory`. Returns each source's object file."""
    generate(read_header(get_compiler(), headers), output_directory)
    command = get_compile_command(output_directory, headers)
    _link_forwarder(command, output_directory)

    def compile_source(source: Path) -> Path:
        object_path = output_directory / f"{source.parent.name}-{source.stem}.o"
        subprocess.run([*command, *flags, "-c", source, "-o", object_path], check=True)
        return object_path

    sources = [path for root in (output_directory, *SOURCES) for path in sorted(root.rglob("*.c"))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(sources, pool.map(compile_source, sources), strict=True))


def build(target: Path, flags: list[str], headers: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as directory:
        objects = compile_objects(Path(directory), flags, headers or get_cuda_headers()).values()
        new_target = target.with_suffix(".new.so")  # running programs keep the one that they mapped
        subprocess.run(
            [*get_compiler(), *flags, *objects, *_LINK_FLAGS, "-o", new_target], check=True
        )
        new_target.replace(target)


if __name__ == "__main__":
    build(LIBRARY, sys.argv[1:])
