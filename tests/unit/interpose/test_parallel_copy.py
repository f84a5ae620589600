"""The journal's multithreaded copy, compared with memmove."""

import ctypes
import random
import subprocess

import pytest

from interpose.build import SOURCES

MIB = 1 << 20
CONTENTS = random.Random(0).randbytes(36 * MIB)
# Replaces the affinity mask by a full one, so that every worker starts on any machine.
AFFINITY_STUB = """
    #include <string.h>
    int __wrap_sched_getaffinity(int pid, size_t size, void *cpus) {
      return memset(cpus, 0xff, size), 0;
    }
"""


@pytest.fixture(scope="module")
def copy_in_parallel(tmp_path_factory):
    library = tmp_path_factory.mktemp("parallel_copy") / "library.so"
    sources = SOURCES[0] / "journal/parallel_copy.c", SOURCES[0] / "base/thread.c", "-xc", "-"
    flags = "-shared", "-fPIC", "-O2", "-pthread", "-D_GNU_SOURCE", "-Wl,--wrap=sched_getaffinity"
    command = ["cc", *flags, f"-I{SOURCES[0]}", *sources, "-o", library]
    subprocess.run(command, input=AFFINITY_STUB, text=True, check=True)
    function = ctypes.CDLL(library).copy_in_parallel
    function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    return function


@pytest.mark.parametrize("size", [0, 4 * MIB - 1, 4 * MIB, 4 * MIB + 1, 7 * MIB + 23, 17 * MIB - 5])
def test_the_result_equals_that_of_memmove(copy_in_parallel, size):
    actual, expected = bytearray(CONTENTS), bytearray(CONTENTS)
    address = ctypes.addressof(ctypes.c_char.from_buffer(actual))
    overlapping, disjoint = [0, 1, size - 1], [size, size + 3, size + 8]
    for start, distance in enumerate(overlapping + disjoint, start=1):
        for destination, source in [(start, start + distance), (start + distance + 1, start + 1)]:
            copy_in_parallel(address + destination, address + source, size)
            expected[destination : destination + size] = expected[source : source + size]
            is_equal = actual == expected  # pytest would diff the buffers
            assert is_equal, (destination, source)
            actual[:] = expected[:] = CONTENTS
