import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptx_rewriter import PtxError, parse, parser
from ptx_rewriter.syntax import Declaration, Edit, Instruction, Label, Variable
from tests.support.toolkit import HEADER, compile_cuda, create_ptx, read_kernel, seeded

SYNTAX_SOURCE = read_kernel("ptx_syntax.cu")
STATEMENT_TOKENS = [
    *("again", ":", "@", "!", "p", "ld", ".shared::cta", ".v2", ".b32"),
    *("{", "r0", ",", "r1", "}", ",", "[", "d0", "+", "-4", "]", ";"),
    *("{", "bar", ".sync ", "0", ";", "}"),
]
WHITESPACE = st.sampled_from([" ", "\t", "\n", "\r\n", " /* ; } ret; */", " // bar.sync 0; é {\n"])


def summarize_statements(function):
    return [
        (s.guard, s.name, s.modifiers, s.split_operands(), s.scope)
        if isinstance(s, Instruction)
        else s.name
        for s in function.statements
        if not isinstance(s, Declaration)
    ]


@pytest.mark.parametrize("options", [(), ("-lineinfo",), ("-G",), ("-rdc=true",)])
def test_compiler_output_round_trips_and_every_instruction_is_parsed(options):
    ptx = compile_cuda(SYNTAX_SOURCE, *options)
    module = parse(ptx)
    assert module.render() == ptx
    assert [function.name for function in module.kernels] == ["k"]
    names = [s.name for f in module.functions for s in f.statements if isinstance(s, Instruction)]
    for name in ("bar", "ld", "st"):
        assert names.count(name) == ptx.count(f"\t{name}.")


@pytest.mark.parametrize(
    "transform",
    [
        lambda b: b.replace(b"\n", b"\r\n"),
        lambda b: b"\xef\xbb\xbf" + b,
        lambda b: "// größe 大\n".encode() + b,
        lambda b: b"/* latin-1 \xe9 */" + b,
        lambda b: b + b"\0\0\0",
        lambda b: b.replace(b"\n", b" "),
        lambda b: b'# 1 "k.ptx"\n' + b,
    ],
)
def test_encodings_and_line_endings_parse_alike_and_round_trip(transform):
    clean = create_ptx("top: @p bra top; ret;").encode()
    module = parse(transform(clean))
    assert bytes(module) == transform(clean)
    assert summarize_statements(module.kernels[0]) == summarize_statements(parse(clean).kernels[0])


@seeded(max_examples=200)
@given(st.lists(WHITESPACE, min_size=len(STATEMENT_TOKENS), max_size=len(STATEMENT_TOKENS)))
def test_layout_and_comments_do_not_change_the_tree(separators):
    text = create_ptx("".join(map("".join, zip(STATEMENT_TOKENS, separators, strict=True))))
    assert summarize_statements(parse(text).kernels[0]) == [
        "again",
        (
            "!p",
            "ld",
            ("shared::cta", "v2", "b32"),
            [["{", "r0", ",", "r1", "}"], ["[", "d0", "+", "-", "4", "]"]],
            0,
        ),
        (None, "bar", ("sync",), [["0"]], 1),
    ]


def test_edits_apply_to_the_spans_of_nodes():
    module = parse(create_ptx("a: /* c */ ret ; // d"))
    label, ret = module.kernels[0].statements[-2:]
    assert isinstance(label, Label)
    edits = [Edit(ret.start, ret.end, "exit;"), Edit(label.end, label.end, " trap;")]
    assert module.render(edits) == create_ptx("a: trap; /* c */ exit; // d")


def test_declarations_give_their_variables():
    text = ".global .align 8 .v2 .f16x2 a[2][0x10] = {{1, 2}, {3}}, b; .extern .shared .b8 c[];"
    module = parse(create_ptx("", preamble=text))
    variables = [
        v for d in module.declarations for v in parser.parse_variables(module, d.start, d.end)
    ]
    assert [(v.name, v.space, v.size) for v in variables] == [
        ("a", "global", 256),
        ("b", "global", 8),
        ("c", "shared", 0),
    ]
    registers = module.kernels[0].statements[1]
    assert parser.parse_variables(module, registers.start, registers.end) == [
        Variable("r", "reg", "b32", 1, 1, 8)
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "line 1: expected '.version', found the end"),
        ("__global__ void k() {}", "line 1: expected '.version'"),
        (b"\x7fELF\2\1\1", "this is a cubin"),
        (b"\x50\xed\x55\xba", "this is a fatbin"),
        (HEADER.encode("utf-16"), "UTF-16"),
        (create_ptx("\nmov.b32 r0, 1\nret;"), "line 6: .*found 'mov.b32 r0, 1'"),
        (create_ptx("\n.reg .b32 x\nbar.sync 0;"), "line 6: .*found '.reg .b32 x'"),
        (create_ptx("\n.loc 1 2 3\nld.b32 r0, [d0;"), "line 7: "),
        (create_ptx("ret;")[:-2], "line 6: .*'}' of k, found the end"),
        (create_ptx("\n/* ret;"), "line 6: .*never closed"),
        (create_ptx("\n\x1b[2Jé;"), r"line 6: .*'\\x1b\[2J\\xe9;'"),
        (HEADER + '#include "a.ptx"', "line 4: .*preprocessor"),
        (HEADER + ".entry k(.param .u64 a {}", r"line 4: expected '\)'"),
        (HEADER + "\0.entry k() {}", "line 4: "),
        (create_ptx("{" * 100_000), "line 5: .*limit of 256"),
        (create_ptx("ret;", "// a remark").replace("\n", "\r"), "line 1: lines end with CR alone"),
        (f"// first\n{HEADER}".replace("\n", "\r") + "\n\0", "line 1: lines end with CR alone"),
    ],
    ids=range(17),
)
def test_bad_input_names_its_line_and_cause(source, message):
    with pytest.raises(PtxError, match=message):
        parse(source)


def test_cr_alone_is_a_space_where_no_comment_depends_on_it():
    assert [each.name for each in parse(create_ptx("ret;").replace("\n", "\r")).kernels] == ["k"]


def test_input_over_the_size_limit_is_refused():
    with pytest.raises(PtxError, match="256 MiB"):
        parse(bytes(parser.MAX_SIZE + 1))


@seeded(max_examples=200)
@given(st.data())
def test_corrupt_input_round_trips_or_raises_ptx_error(data):
    ptx = compile_cuda(SYNTAX_SOURCE, "-lineinfo").encode()
    start = data.draw(st.integers(0, len(ptx)))
    end = data.draw(st.sampled_from([start, start + 1, start + 20, len(ptx)]))
    corrupt = ptx[:start] + data.draw(st.binary(max_size=3)) + ptx[end:]
    with contextlib.suppress(PtxError):
        assert bytes(parse(corrupt)) == corrupt
