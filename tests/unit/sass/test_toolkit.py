"""Checks the assumptions that the other tests make about NVIDIA's compilers."""

import pytest

from tests.support.toolkit import assemble, assemble_with_cuda12, compile_file, create_ptx


def test_assemble_accepts_valid_and_rejects_invalid_ptx():
    assert assemble(create_ptx("ret;")).startswith(b"\x7fELF")
    with pytest.raises(AssertionError, match="Unknown symbol"):
        assemble(create_ptx("mov.b32 r0, nowhere;"))


def test_the_two_toolkits_give_the_two_abis():
    text, binary = compile_file("sass_variables.cu")
    assert (assemble_with_cuda12(text)[8], binary[8]) == (7, 8)
