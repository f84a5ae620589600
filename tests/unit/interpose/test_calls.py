"""The table of calls, against cuda.h."""

import re
import subprocess
from fnmatch import filter as filter_names
from importlib.metadata import distribution

import pytest
from elftools.elf.elffile import ELFFile

from interpose import LIBRARY
from interpose.build import SOURCES, build, get_cuda_headers, get_unpacked_headers
from interpose.calls import CALLS, EndsProtection, find_rules, get_rule
from interpose.header import read_header

# The frameworks' own code. NVIDIA's libraries, which Triton bundles, are not read.
FRAMEWORK_FILES = {
    "torch": [
        "torch/lib/libc10_cuda.so",
        "torch/lib/libcaffe2_nvrtc.so",
        "torch/lib/libtorch_cpu.so",
        "torch/lib/libtorch_cuda.so",
        "torch/lib/libtorch_cuda_linalg.so",
        "torch/lib/libtorch_python.so",
    ],
    "triton": [
        "triton/_C/libproton.so",
        "triton/_C/libtriton.so",
        "triton/backends/nvidia/driver.c",
        "triton/tools/extra/cuda/compile.c",
    ],
}
# Names of other libraries, their functions, and C types and variables.
NON_DRIVER_NAME = re.compile(
    r"cu(BLAS|Blas|DNN|DSS|FFT|File|SOLVE|SPARSE)\w*|cu(Double)?Complex|\w+_t|cuLaunchKernelExHandle"
)
# What the frameworks call only for optional features, and so may end protection.
OPTIONAL_FEATURE_CALLS = {
    # Green contexts.
    "cuCtxFromGreenCtx",
    "cuDevResourceGenerateDesc",
    "cuDevSmResourceSplitByCount",
    "cuDeviceGetDevResource",
    "cuGreenCtxCreate",
    "cuGreenCtxDestroy",
    "cuGreenCtxStreamCreate",
    # Symmetric memory, and tensors shared between processes.
    "cuMemImportFromShareableHandle",
    "cuMulticastAddDevice",
    "cuMulticastBindMem",
    "cuMulticastBindMem_v2",
    "cuMulticastCreate",
    "cuMulticastUnbind",
}


@pytest.fixture(scope="module")
def names():
    return list(read_header(["cc"], get_cuda_headers()).functions)


def test_every_call_has_exactly_one_rule(names):
    base_names = [name for name in names if not name.endswith(("_ptds", "_ptsz"))]
    assert [name for name in base_names if len(find_rules(name)) != 1] == []


def test_every_rule_has_a_call(names):
    assert [pattern for pattern in CALLS if not filter_names(names, pattern)] == []


def test_the_shim_exports_the_driver_nccl_and_only_known_extras(names):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True)
    exports = {line.split()[-1] for line in listing.splitlines()}
    nccl = re.findall(r"X\((nccl\w+)", (SOURCES[1] / "calls.h").read_text())
    api_source = "".join(path.read_text() for path in SOURCES[0].glob("api/*.c"))
    adapter_names = re.findall(r"EXPORT \w+ (concordia_\w+)", api_source)
    exit_names = ["_exit", "_Exit", "quick_exit", "fexecve"]
    exec_names = [f"exec{suffix}" for suffix in ("l", "le", "lp", "v", "ve", "veat", "vp", "vpe")]
    assert exports == {*names, *nccl, *adapter_names, *exit_names, *exec_names, "dlsym", "bind"}


def test_wildcards_only_end_protection():
    wildcards = [pattern for pattern in CALLS if "*" in pattern]
    assert [pattern for pattern in wildcards if CALLS[pattern] != EndsProtection()] == []


@pytest.mark.parametrize("release", ["cu12", "oldest"])
def test_the_shim_builds_against_older_headers(tmp_path, release):
    build(tmp_path / "libconcordia.so", ["-Werror"], get_unpacked_headers(release))


def read_identifiers(path):
    """The `cuXxx` words of a C file, or of a library's dynamic symbols and string constants."""
    with path.open("rb") as file:
        if path.suffix == ".c":
            text = file.read()
        else:
            sections = map(ELFFile(file).get_section_by_name, [".dynstr", ".rodata"])
            text = b"\0".join(section.data() for section in sections if section)
    # torch's error messages name the members of its function table, which end in "_".
    return {word.decode().rstrip("_") for word in re.findall(rb"\bcu[A-Z]\w+", text)}


def get_newest_version(name, names):
    """The symbol that cuGetProcAddress and the macros of cuda.h resolve `name` to."""
    return max(filter_names(names, f"{name}_v[0-9]"), default=name)


@pytest.mark.parametrize("framework", FRAMEWORK_FILES)
def test_every_driver_function_that_a_framework_names_has_a_reviewed_rule(framework, names):
    if any("-cu12" in requirement for requirement in distribution("torch").requires):
        names = list(read_header(["cc"], get_unpacked_headers("cu12")).functions)
    paths = map(distribution(framework).locate_file, FRAMEWORK_FILES[framework])
    identifiers = {word for path in paths for word in read_identifiers(path)}
    functions = {
        get_newest_version(word, names)
        for word in identifiers
        if word in names or not NON_DRIVER_NAME.fullmatch(word)
    }
    assert "cuLaunchKernel" in functions
    assert functions - set(names) == set(), "the shim's cuda.h lacks these functions"
    ending_protection = {name for name in functions if get_rule(name) == EndsProtection()}
    assert ending_protection - OPTIONAL_FEATURE_CALLS == set()
