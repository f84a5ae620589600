import pytest

from tests.support.ptx_interpreter import ROTATE, Gpu, compute_rotate_result
from tests.support.toolkit import compile_cuda, create_ptx


def test_the_interpreter_agrees_with_numpy():
    gpu = Gpu(1)
    out = gpu.allocate(48)
    assert gpu.launch(compile_cuda(ROTATE), "k", [3], [4], out, 30).run()
    assert gpu.read(out, 48) == compute_rotate_result(3, 30)


def test_the_interpreter_detects_a_stale_address():
    stale = Gpu(1).allocate(4)
    with pytest.raises(AssertionError, match="not allocated"):
        Gpu(2).launch(
            create_ptx("ld.param.u64 d0, [out]; st.u32 [d0], 1;"), "k", [1], [1], stale
        ).run()
