"""Fuzzes the PTX parser and both passes. Needs atheris.

Usage: python -m tools.fuzz.ptx DIRECTORY_OF_PTX -max_total_time=60

libFuzzer adds the inputs that it finds to the directory, so give it a copy.
"""

import contextlib
import sys

import atheris  # type: ignore[import-not-found,import-untyped,unused-ignore]

with atheris.instrument_imports():
    from ptx_rewriter import CheckpointError, PtxError, checkpointable, instrument, parse


def check_source(source: bytes) -> None:
    try:
        module = parse(source)
    except PtxError:
        return
    assert bytes(module) == source
    assert len(parse(instrument(source, 0x1000).ptx).functions) == len(module.functions)
    for kernel in module.kernels[:1]:
        with contextlib.suppress(PtxError, CheckpointError):
            checkpointable(source, kernel.name)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check_source)
    atheris.Fuzz()
