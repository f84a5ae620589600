import contextlib
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptx_rewriter import CheckpointError, checkpointable, hazards, instrument, parse
from ptx_rewriter.flow import ControlFlowGraph
from ptx_rewriter.registers import SymbolTable
from tests.support.ptx_interpreter import ROTATE, Gpu, compute_rotate_result
from tests.support.toolkit import assemble, compile_cuda, create_ptx, read_kernel, seeded

LIVE_STATE = read_kernel("ptx_live_state.cu")
ROUNDS, OUTPUT_SIZE, SHARED_SIZE = 12, 128, 18
WEIGHTS = struct.pack(f"<{ROUNDS}I", *range(3, 3 + ROUNDS))


def launch_live_state(gpu, ptx, name, out, *extra):
    job = struct.pack("<i4xQ", ROUNDS, gpu.allocate(WEIGHTS))
    return gpu.launch(ptx, name, (2, 2), (4, 2), out, job, *extra, dynamic_shared=SHARED_SIZE)


def finish_launch(launch, request, steps):
    """Runs `launch` to its end. Requests a checkpoint after `steps`, unless that is None."""
    if steps is not None:
        launch.run(steps)
        launch.gpu.write_word(request, 1)
    assert launch.run()


@pytest.fixture(scope="module")
def expected():
    gpu = Gpu(0)
    out = gpu.allocate(bytes(OUTPUT_SIZE))
    assert launch_live_state(gpu, compile_cuda(LIVE_STATE), "k", out).run()
    return gpu.read(out, OUTPUT_SIZE)


@seeded(max_examples=8)
@given(stops=st.lists(st.integers(0, 700), min_size=1, max_size=2))
def test_a_kernel_resumed_in_other_processes_gives_identical_output(expected, stops):
    result, saved = bytes(OUTPUT_SIZE), None
    for process, steps in enumerate([*stops, None], 1):
        ptx = compile_cuda(LIVE_STATE, architecture=80 if process % 2 else 90)
        program = checkpointable(ptx, "k")
        size = program.state_size(4, 8, SHARED_SIZE)
        gpu = Gpu(process, shared_start=0x400 * process)
        out, state, request = map(gpu.allocate, (result, saved or size, bytes(4)))
        name = program.resume_kernel if saved else program.kernel
        launch = launch_live_state(gpu, program.ptx, name, out, state, request)
        finish_launch(launch, request, steps)
        result, saved = gpu.read(out, OUTPUT_SIZE), gpu.read(state, size)
        assert (program.pending(saved) == 0) == (steps is None) == (result == expected)


class StoppedLaunch:
    """A launch of `source` that was checkpointed, and a new process to resume it in."""

    def __init__(self, source, *arguments, steps=400):
        self.program = checkpointable(source, "k")
        self.size = self.program.state_size(1, 4)
        gpu = Gpu(1)
        out, state, request = map(gpu.allocate, (16, self.size, bytes(4)))
        launch = gpu.launch(self.program.ptx, "k", [1], [4], out, *arguments, state, request)
        finish_launch(launch, request, steps)
        self.saved = gpu.read(state, self.size)

    def resume(self, *arguments, seed=2, threads=4, output_offset=0, program=None):
        gpu = Gpu(seed)
        out, state, request = map(gpu.allocate, (16 + output_offset, self.saved, bytes(4)))
        ptx, out = (program or self.program).ptx, out + output_offset
        assert gpu.launch(ptx, "k_resume", [1], [threads], out, *arguments, state, request).run()
        new_state = gpu.read(state, self.size)
        if new_state[0]:
            assert new_state[8:] == self.saved[8:], "a refusal must leave the state usable"
        assert self.program.pending(new_state) == 0
        return gpu.read(out, 16)


def test_a_resume_that_does_not_match_is_refused_with_the_cause():
    stopped = StoppedLaunch(compile_cuda(ROTATE), 50)
    assert stopped.program.pending(stopped.saved) == 1
    assert stopped.resume(50) == compute_rotate_result(1, 50)
    other = checkpointable(compile_cuda(ROTATE.replace("3 *", "5 *")), "k")
    for arguments, changes, cause in [
        ([51], {}, "argument k_param_1 has changed"),
        ([50], {"threads": 3}, "block's shape"),
        ([50], {"output_offset": 4}, "k_param_0 has changed by other than a multiple of 256"),
        ([50], {"program": other}, "not the one that saved"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            stopped.resume(*arguments, **changes)
    with pytest.raises(CheckpointError, match="not saved by this kernel"):
        other.pending(stopped.saved)
    for size in (0, stopped.size - 1):
        with pytest.raises(CheckpointError, match="truncated"):
            stopped.program.pending(stopped.saved[:size])


LOOP = "mov.u32 r0, 0; a: bar.sync 0; add.u32 r0, r0, 1; setp.lt.u32 p, r0, 90; @p bra a;"


@pytest.mark.parametrize(
    ("encode", "decode"),
    [
        ("xor.b64 d1, d0, 5;", "xor.b64 d0, d1, 5;"),
        ("st.shared.u64 [slot], d0;", "ld.shared.u64 d0, [slot];"),
        ("setp.eq.u64 q, d0, 0; selp.b64 d0, 8, d0, q;", ""),
    ],
)
def test_an_address_that_cannot_be_tracked_is_pinned(encode, decode):
    body = f".shared .u64 slot; ld.param.u64 d0, [out]; {encode} {LOOP} {decode} st.u32 [d0], r0;"
    stopped = StoppedLaunch(create_ptx(body))
    assert stopped.resume(seed=1)[0] == 90
    with pytest.raises(CheckpointError, match="argument out has changed, and the saved values"):
        stopped.resume(seed=2)


def compile_loop(parameter, update, setup=""):
    """A kernel `k(out, parameter)` that runs `update` between barriers."""
    return compile_cuda(f"""
        extern "C" __global__ void k(unsigned* out, {parameter}) {{
          unsigned value = threadIdx.x;
          {setup};
          _Pragma("unroll 1") for (int i = 0; i < 90; ++i) {{ __syncthreads(); {update}; }}
          out[threadIdx.x] = value;
        }}""")


def assert_argument_is_pinned(ptx, original, changed):
    stopped = StoppedLaunch(ptx, original)
    assert stopped.program.pending(stopped.saved) == 1
    stopped.resume(original)
    with pytest.raises(CheckpointError, match=r"argument k_param_1 .*has changed, and the saved"):
        stopped.resume(changed)


@pytest.mark.parametrize("update", ["value = 3 * value + (i < n)", "value += ((char*)out)[n]"])
def test_a_64_bit_integer_argument_is_pinned(update):
    assert_argument_is_pinned(compile_loop("long long n", update), 5, 5 + 256)


def test_an_argument_that_is_read_at_a_variable_offset_is_pinned():
    ptx = create_ptx(f"mov.u64 d0, k_param_1; add.u64 d1, d0, 8; {LOOP} ld.param.u32 r1, [d1];")
    ptx = ptx.replace("out)", "out, .param .align 4 .b8 k_param_1[12])")
    assert_argument_is_pinned(ptx, bytes(12), struct.pack("<3I", 0, 0, 1))


LOAD_POINTER = "unsigned* pointer = table[threadIdx.x]"


@pytest.mark.parametrize(
    ("setup", "update", "cause"),
    [
        (LOAD_POINTER, "value += pointer[i]", "may be a pointer loaded from memory"),
        (
            f"__shared__ unsigned* slots[4]; {LOAD_POINTER}; slots[threadIdx.x] = pointer",
            "value += slots[i % 4][i]",
            "shared or local memory may hold a pointer",
        ),
    ],
    ids=["register", "shared memory"],
)
def test_a_loaded_pointer_in_the_saved_state_is_refused(setup, update, cause):
    with pytest.raises(CheckpointError, match=cause):
        checkpointable(compile_loop("unsigned** table", update, setup), "k")


@pytest.mark.parametrize(
    ("parameter", "setup", "update"),
    [
        ("unsigned** table", "", "value += table[i][value]"),
        ("long long* table", "long long index = table[value]", "out[index + i] = i"),
    ],
    ids=["pointer loaded after the barrier", "64-bit index"],
)
def test_other_loaded_values_are_accepted(parameter, setup, update):
    assert not checkpointable(compile_loop(parameter, update, setup), "k").report.declined


def test_a_block_stops_only_where_every_thread_can():
    body = f"""
        ld.param.u64 d0, [out]; mov.u32 r1, %tid.x; setp.eq.u32 q, r1, 0; @q bra b;
        {LOOP} st.u32 [d0], r0; ret;
        b: add.u32 r1, r1, 1; {{ barrier.sync 0; }} setp.lt.u32 q, r1, 90; @q bra b;"""
    stopped = StoppedLaunch(create_ptx(body))
    assert stopped.program.pending(stopped.saved) == 0


@pytest.mark.parametrize(
    ("body", "live"),
    [
        ("mov.u32 r0, 1; mov.u32 r1, 2; bar.sync 0; mov.u32 r1, r0; st.u32 [d0], r1;", "d0 r0"),
        ("bar.sync 0; @p mov.u32 r0, 1; st.u32 [0], r0;", "p r0"),
        ("a: st.u32 [0], r2; bar.sync 0; bra a;", "r2"),
        ("bar.sync 0; { .reg .b32 r0; mov.u32 r0, 1; } st.u32 [0], r0;", "r0"),
        ("bar.sync 0; ld.v2.u32 {r0, r1}, [d1]; setp.eq.u32 p|q, r0, r1; @q ret;", "d1"),
        ("bar.sync 0; nanosleep.u32 r3; ret; st.u32 [0], r4;", "r3"),
    ],
)
def test_liveness(body, live):
    module = parse(create_ptx(body))
    flow = ControlFlowGraph(module.kernels[0])
    (index,) = (
        index for index, instruction in flow.instructions.items() if instruction.name == "bar"
    )
    assert (
        sorted(
            symbol.name for symbol in SymbolTable(module, flow).find_live_registers([index])[index]
        )
        == live.split()
    )


CALLS = read_kernel("ptx_calls.cu")


@pytest.mark.parametrize(
    ("source", "name", "option"),
    [
        (LIVE_STATE, "k", "-lineinfo"),
        (CALLS, "k", "-lineinfo"),
        (CALLS, "k", "-G"),
        (CALLS, "bare", "-w"),
    ],
    ids=["live state", "calls", "debug", "no parameters"],
)
def test_ptxas_accepts_both_kernels(source, name, option):
    program = checkpointable(compile_cuda(source, option, architecture=80), name)
    assert program.report.sites
    assert f".text.{name}_resume".encode() in assemble(program.ptx, "sm_90")


SYNC = "bar.sync 0;"
PASS_D1 = "{ .param .b64 a; st.param.b64 [a], d1; call f, (a); }"
DEREFERENCE = ".func f(.param .b64 a) { .reg .b64 d; ld.param.b64 d, [a]; st.u32 [d], 1; }"


@pytest.mark.parametrize(
    ("body", "preamble", "cause"),
    [
        ("ret;", "", "no barrier at which it can stop"),
        ("bar.sync 0, 64;", "", "line 5: it is not a plain barrier"),
        (f"@p {SYNC}", "", "has a guard"),
        (f"add.cc.u32 r0, r1, r2; {SYNC} addc.u32 r0, r1, r2;", "", "carry flag is live"),
        (f".reg .v2 .b32 v; {SYNC} mov.b32 v.x, 1; st.v2.b32 [d0], v;", "", "v is live"),
        (f"mul.f32 f0, f1, f2; {SYNC} add.f32 f0, f0, f1;", "", hazards.FUSION),
        (f"{SYNC} mbarrier.init.b64 [d0], 1;", "", "mbarriers"),
        (f"{SYNC} barrier.cluster.arrive;", "", "clusters"),
        (f"{SYNC} bar.arrive 1, 64;", "", "split barriers"),
        (f"{SYNC} a: ld.volatile.u32 r0, [d0]; setp.eq.u32 p, r0, 0; @p bra a;", "", "may wait"),
        (f"{SYNC} call f;", f".func f() {{ {SYNC} }}", "f synchronises"),
        (f"{SYNC} call f;", ".func f() { .shared .u32 s; st.shared.u32 [s], 1; }", "s is declared"),
        (f"{SYNC} call f;", ".extern .func f();", "outside the module"),
        (f"{SYNC} t: .callprototype _ (); call d0, (), t;", "", "through a pointer"),
        (f"{SYNC} mov.u32 r0, %smid;", "", "uses %smid, whose value is not valid"),
        (f"mov.u64 d0, %globaltimer; {SYNC}", "", "uses %globaltimer"),
        (f"ld.global.u64 d1, [d0]; {SYNC} {PASS_D1}", DEREFERENCE, "d1 is live .* a pointer"),
        (SYNC, ".entry k_resume() {}", "has a k_resume already"),
    ],
)
def test_a_kernel_whose_state_cannot_be_saved_is_refused(body, preamble, cause):
    with pytest.raises(CheckpointError, match=cause):
        checkpointable(create_ptx(body, preamble), "k")


def test_an_unknown_kernel_name_lists_the_known_ones():
    with pytest.raises(CheckpointError, match=r"no kernel is named 'j'.*: k"):
        checkpointable(create_ptx(SYNC), "j")


@seeded(max_examples=100)
@given(st.data())
def test_invalid_operands_are_rewritten_or_raise_checkpoint_error(data):
    opcodes = "ld ld.param.u64 st.param mov.u64 cvta cvta.shared.u64 cvt.u64.u32 add.s64 mul.f32"
    opcodes += " add.f32 selp.b64 atom call bra brx.idx bar.sync barrier.red"
    operands = "d0 d1 r0 p out [out] [out+d0] [] {} {d0,d1} () (r0) a 0 - _ .x v v.x s"
    instruction = st.builds(
        lambda opcode, values: f"{opcode} {', '.join(values)};",
        st.sampled_from(opcodes.split()),
        st.lists(st.sampled_from(operands.split()), max_size=4),
    )
    body = " ".join(data.draw(st.lists(instruction, max_size=8)))
    source = create_ptx(f".reg .v2 .b64 v; .shared .b8 s[8]; a: {SYNC} {body} @p bra a;")
    assert len(parse(instrument(source, 0x1000).ptx).kernels) == 1
    with contextlib.suppress(CheckpointError):
        assert len(parse(checkpointable(source, "k").ptx).kernels) == 2
