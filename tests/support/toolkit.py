"""NVIDIA's compilers, from their wheels. They compile test inputs and validate rewritten code."""

import re
import subprocess
import tempfile
from functools import cache, partial
from importlib.metadata import distribution
from pathlib import Path

from cuda.bindings import nvfatbin, nvrtc
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

HEADER = ".version 8.0\n.target sm_90a\n.address_size 64\n"
REGISTERS = ".reg .pred p, q; .reg .b32 r<8>; .reg .f32 f<8>; .reg .b64 d<8>;"
KERNELS = Path(__file__).parent / "kernels"
PACKINGS = {
    "plain": ["-compress=false"],
    "lz4": ["-compress-all", "-compress-mode=speed"],
    "zstd": ["-compress-all", "-compress-mode=size"],
}


# Hypothesis settings that give the same examples in every run, however loaded the machine is.
seeded = partial(
    settings,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)


@cache
def find_program(wheel, name):
    return next(file.locate() for file in distribution(wheel).files if file.name == name)


def read_kernel(file_name):
    return (KERNELS / file_name).read_text()


def create_ptx(body, preamble=""):
    """A module whose kernel `k(out)` has `body`, which starts on the line after `preamble`."""
    return f"{HEADER}{preamble}\n.visible .entry k(.param .u64 out) {{ {REGISTERS} {body}\n}}\n"


def _run_nvrtc(source, name, flags, *outputs):
    def read_output(part):
        output = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(handle)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(handle, output)
        return bytes(output)

    _, handle = nvrtc.nvrtcCreateProgram(source, name.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(handle, len(flags), [flag.encode() for flag in flags])
    assert status == 0, read_output("ProgramLog").decode()
    results = tuple(map(read_output, outputs))
    nvrtc.nvrtcDestroyProgram(handle)
    return results


@cache
def compile_cuda(source, *options, architecture=90):
    (ptx,) = _run_nvrtc(
        source.encode(), "test.cu", [f"-arch=compute_{architecture}", *options], "PTX"
    )
    return ptx.rstrip(b"\0").decode()


@cache
def compile_file(name, arch=90, *options):
    """The PTX and the ABI 8 cubin of a file in kernels/."""
    source = read_kernel(name).encode()
    return _run_nvrtc(source, name, [f"-arch=sm_{arch}", *options], "PTX", "CUBIN")


def assemble(ptx, architecture="sm_90a", wheel="nvidia-cuda-nvcc"):
    with tempfile.TemporaryDirectory() as directory:
        source, cubin = Path(directory, "in.ptx"), Path(directory, "out.cubin")
        source.write_bytes(ptx.encode())
        command = [find_program(wheel, "ptxas"), "-arch", architecture, source, "-o", cubin]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return cubin.read_bytes()


@cache
def assemble_with_cuda12(text, arch=90):
    """An ABI 7 cubin, as CUDA 12 builds of PyTorch have them."""
    compatible_ptx = re.sub(r"\.version 9\.\d+", ".version 8.7", text.rstrip(b"\0").decode())
    return assemble(compatible_ptx, f"sm_{arch}", "nvidia-cuda-nvcc-cu12")


def pack_images(images, packing="zstd"):
    """A fatbin of (architecture, cubin or PTX) pairs."""
    handle = nvfatbin.create(PACKINGS[packing], len(PACKINGS[packing]))
    for arch, image in images:
        if image.startswith(b"\x7fELF"):
            nvfatbin.add_cubin(handle, image, len(image), str(arch), "module")
        else:
            nvfatbin.add_ptx(handle, image, len(image), str(arch), "module", "")
    result = bytearray(nvfatbin.size(handle))
    nvfatbin.get(handle, result)
    nvfatbin.destroy(handle)
    return bytes(result)


def build_library(directory, fatbins, source="", *flags):
    """A shared library with fatbins where nvcc would put them."""
    (directory / "fatbins").write_bytes(b"".join(fatbins))
    section = r'asm(".pushsection .nv_fatbin,\"a\"\n.incbin \"fatbins\"\n.popsection");'
    arguments = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libmine.so", *flags]
    subprocess.run(arguments, input=section + source, text=True, cwd=directory, check=True)
    return directory / "libmine.so"


@st.composite
def corrupt_bytes(draw, image, offset_ranges=None):
    """`image` with a few bytes overwritten, within `offset_ranges` or anywhere."""
    ranges = offset_ranges or [range(len(image))]
    offsets = st.one_of([st.integers(r.start, r.stop - 1) for r in ranges])
    result = bytearray(image)
    for offset, value in draw(st.lists(st.tuples(offsets, st.integers(0, 255)), max_size=6)):
        result[offset] = value
    return bytes(result)
