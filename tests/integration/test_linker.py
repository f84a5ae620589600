"""A linker's state across faults."""

import pytest

from tests.conftest import wait_until
from tests.support.console_sources import NO_CHECKPOINTS

STEPS = (
    "cuda.cuLinkCreate(2, keys, values, ctypes.byref(link))",
    "cuda.cuLinkAddData(link, 0, data, 3, b'first', 0, None, None); data.value = b'xyz'",
    "cuda.cuLinkAddData(link, 0, data, 3, None, 0, None, None)",
    "cuda.cuLinkComplete(link, ctypes.byref(image), ctypes.byref(size))",
)
SETUP = """
    cuda.start()
    link, image, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t()
    data, log = ctypes.create_string_buffer(b"abc"), ctypes.create_string_buffer(64)
    keys, values = (ctypes.c_int * 2)(5, 6), (ctypes.c_void_p * 2)(ctypes.addressof(log), 64)
"""


@pytest.mark.parametrize("faulting_steps", [{0}, {1}, {2}, {3}, {0, 1, 2, 3}], ids=str)
def test_linking_goes_on_after_a_fault(start_program, faulting_steps):
    program = start_program(**NO_CHECKPOINTS)
    program.execute(SETUP)
    for index, source in enumerate(STEPS):
        program.execute(source + "; fault(); cuda.cuCtxSynchronize()" * (index in faulting_steps))
    assert program("ctypes.string_at(image, size.value).decode()") == "abcxyz"
    program.execute("cuda.cuLinkDestroy(link)")
    wait_until(lambda: len(program.events("recovered")) == len(faulting_steps))
    assert not program.events("gap")


def test_an_input_file_opens_a_gap_until_the_linker_is_destroyed(start_program, tmp_path):
    (path := tmp_path / "input").write_text("abc")
    program = start_program()
    program.execute(SETUP)
    program.execute(f"{STEPS[0]}; cuda.cuLinkAddFile(link, 0, {bytes(path)}, 0, None, None)")
    assert wait_until(lambda: program.events("gap"))[0]["reason"] == "code is being linked"
    assert not program.events("protected")
    program.execute("cuda.cuLinkDestroy(link)")
    wait_until(lambda: program.events("protected"))
