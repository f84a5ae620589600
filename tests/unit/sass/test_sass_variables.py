import pytest
from hypothesis import given
from hypothesis import strategies as st

from sass_patch.cubin import Cubin
from sass_patch.errors import ImageError
from sass_patch.variables import ModuleState, Variable, module_state, mutable_variables
from tests.support.toolkit import (
    assemble_with_cuda12,
    compile_file,
    corrupt_bytes,
    pack_images,
    seeded,
)

EXPECTED = {
    Variable("counter", 4, False),
    Variable("flag", 1, False),
    Variable("table", 24, False),
    Variable("managed", 32, False),
    Variable("coefficients", 32, True),
    Variable("_ZN4mine5readyE", 1, False),
    Variable("_ZN6thrust5callsE", 4, False),
    Variable("_ZZ5touchE8launches", 4, False),
}
HEADER = b".version 8.7\n.target sm_90\n.address_size 64\n"
FORMS = {
    "ptx": lambda text, binary: text,
    "ptx from an editor": lambda text, binary: (
        "\ufeff// größe .global .u32 no;\n".encode() + text.replace(b"\n", b"\r\n")
    ),
    "abi 7": lambda text, binary: assemble_with_cuda12(text),
    "abi 8": lambda text, binary: binary,
    "relocatable": lambda text, binary: compile_file("sass_variables.cu", 90, "-rdc=true")[1],
    "fatbin of a cubin": lambda text, binary: pack_images([(90, binary)]),
    "fatbin of ptx": lambda text, binary: pack_images([(90, text)], "lz4"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_module_has_the_same_state(form):
    state = module_state(FORMS[form](*compile_file("sass_variables.cu")), 90)
    assert set(state.variables) == EXPECTED
    assert state.uses_heap


def test_only_the_entry_for_the_device_counts():
    stateless = assemble_with_cuda12(HEADER + b".entry nothing() { ret; }")
    image = pack_images([(80, compile_file("sass_variables.cu", 80)[1]), (90, stateless)])
    assert set(mutable_variables(image, 86)) == EXPECTED
    assert module_state(image, 90) == module_state(image, 120) == ModuleState([], False)


def test_an_unreadable_entry_is_refused():
    image = bytearray(pack_images([(90, compile_file("sass_variables.cu")[1])]))
    image[16] = 8  # LTO-IR, which the driver compiles
    with pytest.raises(ImageError, match="offset 0x10: cannot read"):
        module_state(image, 90)


def test_ptx_variable_sizes_match_those_from_ptxas():
    text = (
        HEADER
        + b"""
        .visible.global .u32 a, b[0x10], c = 3, octal[010];
        .global .align 16 .v4 .f32 vector[2];
        .const .s16 rows[][2] = {{1, 2}, {3, 4}, {5, 6}}, last[] = {7};
        /* .global .u32 commented; */
        .weak .global /* between */ .b64
            split;
        .global .u16 numbered<2>;
        .entry k(.param .u64 .ptr .global .align 1 p, .param .u64.ptr.const q) {
            .reg .u64 r; .reg .u32 v;
            ld.param.u64 r, [p]; cvta.to.global.u64 r, r; ld.global.u32 v, [r];
            st.global.u16 [numbered0], 1; st.global.u16 [numbered1], 1;
        }"""
    )
    variables = set(module_state(text, 90).variables)
    assert len(variables) == 10
    assert variables == set(module_state(assemble_with_cuda12(text), 90).variables)


@pytest.mark.parametrize(
    "image",
    [b"", b"\0\0\0\0", b"hello", HEADER + b".global .u32 x", HEADER + b".global .u32 x[-1];"],
)
def test_invalid_images_are_refused(image):
    with pytest.raises(ImageError, match="offset 0x"):
        module_state(image, 90)


def test_the_variable_count_is_limited():
    with pytest.raises(ImageError, match="more than 262144 variables"):
        module_state(HEADER + b".global .u8 a<9>, b<262140>;", 90)


@seeded(max_examples=150)
@given(st.data())
def test_corrupt_input_is_read_or_raises_image_error(data):
    text, binary = compile_file("sass_variables.cu")
    tables = [range(64), range(Cubin(binary).header.sections_offset, len(binary))]
    fatbin = pack_images([(90, binary)])
    images = corrupt_bytes(binary, tables) | corrupt_bytes(text[:2000]) | corrupt_bytes(fatbin)
    try:
        assert isinstance(module_state(data.draw(images), 90), ModuleState)
    except ImageError as error:
        assert str(error).startswith("offset 0x")
