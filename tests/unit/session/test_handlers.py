"""The handlers' compiler and its cache, which need no GPU, and the host's fingerprints."""

import re
import subprocess

import numpy as np
import pytest

from jit_handlers import compiler
from jit_handlers.compiler import SOURCES, STACK_BYTES, OperatorRefused, compile_operator
from jit_handlers.fingerprint import get_min_stack_bytes
from jit_handlers.host import HostScanner
from jit_handlers.layout import PAGE_BYTES
from jit_handlers.scans import compute_host_fingerprint, create_span_table
from tests.support.toolkit import find_program
from tools.benchmark.workloads.operators import COUNTER_SOURCE, MANY_REGISTERS_SOURCE, MATH_SOURCE


@pytest.mark.parametrize("seed", [0, 1, 2**63 + 12345, 2**64 - 1])
def test_host_fingerprints_are_the_xxhash_librarys(seed):
    data = np.random.default_rng(0).integers(256, size=5 * PAGE_BYTES, dtype=np.uint8)[3:]
    fingerprints = np.zeros((5, 2), np.uint64)
    spans = create_span_table(data.ctypes.data, data.size, fingerprints.ctypes.data)
    pages = np.pad(data, (0, 3)).reshape(5, -1)
    actual = HostScanner(seed, 1024).scan("delta", spans).fingerprints
    assert np.array_equal(actual, [compute_host_fingerprint(page, seed) for page in pages])


@pytest.mark.parametrize(
    ("file", "name", "architecture", "alignment", "whole"),
    [("fingerprint.cu", "delta", 90, 16, 1), ("handlers.cu", "mark", 80, 1, 0)],
)
def test_handlers_satisfy_the_operator_constraints(file, name, architecture, alignment, whole):
    macros = f"#define ALIGNMENT {alignment}\n#define FULL_SPANS {whole}\n"
    assert compile_operator(macros + (SOURCES / file).read_text(), name, architecture)


def list_functions(cubin):
    return set(re.findall(r"\.text\.([\w$]+)", cubin.decode("latin-1")))


def test_what_an_operator_calls_survives_linking(tmp_path):
    nvlink = find_program("nvidia-cuda-nvcc", "nvlink")
    (tmp_path / "in.cubin").write_bytes(cubin := compile_operator(MATH_SOURCE, "waves", 90))
    subprocess.run([nvlink, "-arch=sm_90", "in.cubin", "-o", "out.cubin"], cwd=tmp_path, check=True)
    assert len(list_functions(cubin)) > 2
    assert list_functions((tmp_path / "out.cubin").read_bytes()) == list_functions(cubin)


@pytest.mark.parametrize("architecture", [80, 90])
def test_worker_reserves_the_operators_stack(architecture):
    source = (SOURCES / "worker.cu").read_bytes()
    for stack_bytes in STACK_BYTES, get_min_stack_bytes(architecture):
        options = compiler._create_options(architecture, {"STACK_BYTES": stack_bytes})
        _, ptx, log = compiler._compile(source, "worker", options)
        assert compiler._compute_stack_bytes(ptx, log) >= stack_bytes


def test_source_with_a_bom_and_crlf_compiles():
    assert compile_operator("\ufeff// \u00b5\r\n" + MATH_SOURCE.replace("\n", "\r\n"), "waves", 90)


RECURSIVE = """__device__ __noinline__ int f(volatile int *p, int n) {
  return n > 1 ? f(p, n - 1) * p[n] + f(p, n - 2) : 1;
}
OPERATOR(tally) { *(int *)argument = f((int *)argument, *(int *)argument); }"""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\n\nOPERATOR(tally) { nonsense; }", r"does not compile: tally\(3\)"),
        (MANY_REGISTERS_SOURCE % {"n": 400}, "too many registers"),
        (COUNTER_SOURCE.replace("tally", "other") % 1, r"no OPERATOR\(tally\)"),
        ("OPERATOR(tally) { __shared__ volatile int s[9]; s[argument] = 1; }", "shared memory"),
        ("__constant__ int c[4]; OPERATOR(tally) { *(int *)argument = c[1]; }", "constant memory"),
        ('OPERATOR(tally) { printf("x"); }', "external function"),
        ('OPERATOR(tally) { asm volatile("bar.sync 3;"); }', "named barrier"),
        ('OPERATOR(tally) { asm volatile("exit;"); }', "exit instruction"),
        ("OPERATOR(tally) { ((Operator)argument)(0); }", "indirect call"),
        (RECURSIVE, "recursion"),
        ("\0", "not text"),
    ],
)
def test_unsupported_operator_source_is_rejected(source, cause):
    with pytest.raises(OperatorRefused, match=cause):
        compile_operator(source, "tally", 90)


def test_cache_hits_and_tolerates_damage_and_an_unwritable_directory(tmp_path, monkeypatch):
    source, compilations, compile_source = tmp_path / "one.cu", [], compiler._compile
    monkeypatch.setattr(
        compiler, "_compile", lambda *args: compilations.append(1) or compile_source(*args)
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source.write_text("__global__ void one(int *p) { *p = N; }")
    first = compiler.compile_source(source, 90, {"N": 1})
    assert compiler.compile_source(source, 90, {"N": 1}) == first
    assert len(compilations) == 1
    (entry,) = (tmp_path / "concordia/kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert compiler.compile_source(source, 90, {"N": 1}) == first
    assert compiler.compile_source(source, 90, {"N": 2}) != first
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    assert compiler.compile_source(source, 90, {"N": 1}) == first
    assert len(compilations) == 4
