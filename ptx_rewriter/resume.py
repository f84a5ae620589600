"""Generates the code that saves a block and the kernel that resumes it (layout: state.py).

Each barrier of the whole block becomes a vote, and the block stops only if every thread has seen
the request. At a barrier where it cannot stop, a thread votes false. The code that saves and
restores comes after the kernel's last statement, where every declaration is in scope.
"""

from collections.abc import Iterable, Iterator

from ptx_rewriter import lexer, sites, state
from ptx_rewriter.addresses import Base
from ptx_rewriter.flow import ControlFlowGraph
from ptx_rewriter.hooks import POLL_INTERVAL_CYCLES
from ptx_rewriter.registers import Symbol
from ptx_rewriter.state import Layout, Slot
from ptx_rewriter.syntax import Edit, Function, Instruction, Module

KERNEL_SUFFIX = "_resume"

Lines = Iterator[str]

_CHUNK_BYTES = 64  # bytes of shared memory that a saving thread claims at a time
_PARAMETERS = ".param .u64 __ck_state, .param .u64 __ck_request"
_PROLOGUE = (
    ".reg .pred %__ck_wanted, %__ck_p;",
    ".reg .b32 %__ck_polled, %__ck_word, %__ck_position;",
    ".reg .b64 %__ck_header, %__ck_block, %__ck_record, %__ck_shared, %__ck_thread, %__ck_threads;",
    ".reg .b64 %__ck_dynamic, %__ck_a, %__ck_b, %__ck_at, %__ck_end;",
    "bra $__ck_enter;",
    "$__ck_start:",
)
_POLL = (
    "ld.param.u64 %__ck_a, [__ck_request];",
    "ld.volatile.u32 %__ck_word, [%__ck_a];",
    "setp.ne.u32 %__ck_wanted, %__ck_word, 0;",
    "mov.u32 %__ck_polled, %clock;",
)


def is_votable_barrier(instruction: Instruction) -> bool:
    plain = sites.is_barrier(instruction) and "sync" in instruction.modifiers
    return plain and len(instruction.split_operands()) == 1


def generate_edits(module: Module, flow: ControlFlowGraph, layout: Layout) -> list[Edit]:
    """Rewrites the kernel in place, and adds the resume kernel after it."""
    function = flow.function
    common = [
        _add_parameters(module, function),
        Edit(function.body_start, function.body_start, _join_lines(_PROLOGUE)),
        *_generate_votes(flow, layout),
    ]
    has_async_copies = any(instruction.name == "cp" for instruction in flow.instructions.values())
    save = list(_generate_save(layout, has_async_copies))

    def create_epilogue(enter: Lines) -> Edit:
        return Edit(function.end - 1, function.end - 1, _join_lines(["exit;", *enter, *save]))

    rename = Edit(function.name_end, function.name_end, KERNEL_SUFFIX)
    span = function.start, function.end
    resume_kernel = module.render(
        [rename, *common, create_epilogue(_generate_resume_entry(layout))], span
    )
    return [
        *common,
        create_epilogue(_generate_entry(layout)),
        Edit(function.end, function.end, f"\n\n{resume_kernel}"),
    ]


def _join_lines(lines: Iterable[str]) -> str:
    return "".join(f"\n{line}" if line.endswith(":") else f"\n\t{line}" for line in lines) + "\n"


def _add_parameters(module: Module, function: Function) -> Edit:
    if not function.parameter_span:
        return Edit(function.name_end, function.name_end, f"({_PARAMETERS})")
    start, end = function.parameter_span
    comma = ", " if lexer.split(module.text[start:end]) else ""
    return Edit(end, end, comma + _PARAMETERS)


def _generate_votes(flow: ControlFlowGraph, layout: Layout) -> Iterator[Edit]:
    for index, barrier in flow.instructions.items():
        if not is_votable_barrier(barrier):
            continue
        aligned = ".aligned" if barrier.name == "bar" or "aligned" in barrier.modifiers else ""
        vote = f"barrier.red.and{aligned}.pred %__ck_p, {' '.join(barrier.split_operands()[0])}"
        if index in layout.slots:
            lines = [
                "mov.u32 %__ck_word, %clock;",
                "sub.u32 %__ck_word, %__ck_word, %__ck_polled;",
                f"setp.lt.u32 %__ck_p, %__ck_word, {POLL_INTERVAL_CYCLES};",
                f"@%__ck_p bra $__ck_vote{index};",
                *_POLL,
                f"$__ck_vote{index}:",
                f"{vote}, %__ck_wanted;",
                f"@%__ck_p bra $__ck_save{index};",
                f"$__ck_back{index}:",
            ]
        else:
            guard = f"@{barrier.guard} " if barrier.guard else ""
            lines = ["setp.ne.u32 %__ck_p, 0, 0;", f"{guard}{vote}, %__ck_p;"]
        yield Edit(barrier.start, barrier.end, _join_lines(lines))


def _generate_linear_index(index: str, total: str, position: str, shape: str) -> Lines:
    yield f"mov.u64 {index}, 0;"
    yield f"mov.u64 {total}, 1;"
    for axis in "xyz":
        yield from _read_special_register("%__ck_a", f"{position}.{axis}")
        yield f"mad.lo.u64 {index}, %__ck_a, {total}, {index};"
        yield from _read_special_register("%__ck_a", f"{shape}.{axis}")
        yield f"mul.lo.u64 {total}, {total}, %__ck_a;"


def _read_special_register(target: str, register: str) -> Lines:
    yield f"mov.u32 %__ck_word, {register};"
    yield f"cvt.u64.u32 {target}, %__ck_word;"


def _generate_state_addresses(layout: Layout) -> Lines:
    """Computes this thread's addresses in the state. Recomputing them keeps no register live."""
    yield "ld.param.u64 %__ck_header, [__ck_state];"
    yield from _generate_linear_index("%__ck_thread", "%__ck_threads", "%tid", "%ntid")
    yield from _generate_linear_index("%__ck_block", "%__ck_b", "%ctaid", "%nctaid")
    yield from _read_special_register("%__ck_dynamic", "%dynamic_smem_size")
    yield f"mad.lo.u64 %__ck_shared, %__ck_threads, {layout.record_size}, {state.RECORDS};"
    yield f"add.u64 %__ck_a, %__ck_dynamic, {layout.shared_size + 7};"
    yield "and.b64 %__ck_a, %__ck_a, -8;"
    yield "add.u64 %__ck_a, %__ck_a, %__ck_shared;"
    yield f"mad.lo.u64 %__ck_block, %__ck_block, %__ck_a, {layout.header_size};"
    yield "add.u64 %__ck_block, %__ck_block, %__ck_header;"
    yield "add.u64 %__ck_shared, %__ck_shared, %__ck_block;"
    yield f"mad.lo.u64 %__ck_record, %__ck_thread, {layout.record_size}, %__ck_block;"
    yield f"add.u64 %__ck_record, %__ck_record, {state.RECORDS};"


def _load_base(base: Base) -> Lines:
    """Loads the current value of `base` into %__ck_a."""
    if base.kind == "parameter":
        yield f"ld.param.u{8 * base.size} %__ck_a, [{base.name}+{base.offset}];"
    elif base.kind == "variable":
        yield f"mov.u64 %__ck_a, {base.name};"
    else:
        yield "mov.u64 %__ck_a, 0;"
        yield f"cvta.{base.name}.u64 %__ck_a, %__ck_a;"


def _generate_checks(layout: Layout) -> list[list[str]]:
    """For each value in the header, code that computes the expected value in %__ck_a."""
    return [
        [f"mov.u64 %__ck_a, {layout.fingerprint:#x};"],
        *(list(_read_special_register("%__ck_a", register)) for register in state.SHAPE),
        *(list(_load_base(base)) for base in layout.pinned),
        *(
            [*_load_base(base), f"and.b64 %__ck_a, %__ck_a, {state.ALIGNMENT - 1};"]
            for base in layout.movable
        ),
    ]


def _generate_entry(layout: Layout) -> Lines:
    yield "$__ck_enter:"
    yield from _generate_state_addresses(layout)
    yield "sub.u64 %__ck_a, %__ck_record, %__ck_header;"
    yield f"setp.ne.u64 %__ck_p, %__ck_a, {layout.header_size + state.RECORDS};"
    yield "@%__ck_p bra $__ck_described;"
    yield "st.u64 [%__ck_header], 0;"
    for number, check in enumerate(_generate_checks(layout), 1):
        yield from check
        yield f"st.u64 [%__ck_header+{8 * number}], %__ck_a;"
    yield "$__ck_described:"
    yield f"st.u32 [%__ck_record], {state.START};"
    yield f"st.u32 [%__ck_block+{state.PENDING}], 1;"
    yield from _generate_block_start()
    yield "barrier.sync 0;"
    yield "bra $__ck_start;"


def _generate_block_start() -> Lines:
    """Exits if a checkpoint is requested. Otherwise marks the block finished until it saves."""
    yield from _POLL
    yield "barrier.red.and.pred %__ck_p, 0, %__ck_wanted;"
    yield "@%__ck_p exit;"
    yield f"st.u32 [%__ck_record], {state.FINISHED};"
    yield f"st.u32 [%__ck_block+{state.PENDING}], 0;"
    yield f"st.u32 [%__ck_block+{state.CURSOR}], 0;"


def _generate_resume_entry(layout: Layout) -> Lines:
    yield "$__ck_enter:"
    yield from _generate_state_addresses(layout)
    for number, check in enumerate(_generate_checks(layout), 1):
        yield from check
        yield f"ld.u64 %__ck_b, [%__ck_header+{8 * number}];"
        yield "setp.ne.u64 %__ck_p, %__ck_a, %__ck_b;"
        yield f"@%__ck_p st.u64 [%__ck_header], {number};"
        yield "@%__ck_p exit;"
    yield "st.u64 [%__ck_header], 0;"
    yield f"ld.u32 %__ck_word, [%__ck_block+{state.PENDING}];"
    yield "setp.eq.u32 %__ck_p, %__ck_word, 0;"
    yield "@%__ck_p exit;"
    yield "ld.u32 %__ck_position, [%__ck_record];"
    yield from _generate_block_start()
    # Finished threads also run this code, so the copy is divided evenly among all threads.
    for symbol, offset, size in _list_shared_parts(layout):
        yield "mov.u64 %__ck_at, %__ck_thread;"
        yield f"mov.u64 %__ck_end, {size};"
        yield from _copy_variable(symbol, "%__ck_shared", offset, "%__ck_threads", is_saving=False)
    yield "barrier.sync 0;"
    yield f"setp.eq.u32 %__ck_p, %__ck_position, {state.START};"
    yield "@%__ck_p bra $__ck_start;"
    yield from _copy_locals(layout, is_saving=False)
    for position, (index, slots) in enumerate(layout.slots.items(), state.FIRST_SITE):
        yield f"setp.ne.u32 %__ck_p, %__ck_position, {position};"
        yield f"@%__ck_p bra $__ck_not{index};"
        for slot in slots:
            yield from _restore_register(slot)
        yield f"bra $__ck_back{index};"
        yield f"$__ck_not{index}:"
    yield "exit;"


def _generate_save(layout: Layout, has_async_copies: bool) -> Lines:
    for position, (index, slots) in enumerate(layout.slots.items(), state.FIRST_SITE):
        yield f"$__ck_save{index}:"
        yield from _generate_state_addresses(layout)
        yield f"st.u32 [%__ck_record], {position};"
        for slot in slots:
            yield from _save_register(slot)
        yield "bra $__ck_save_memory;"
    yield "$__ck_save_memory:"
    yield from _generate_state_addresses(layout)
    if has_async_copies:
        yield "cp.async.wait_all;"
        yield "barrier.sync 0;"
    yield from _copy_locals(layout, is_saving=True)
    yield f"st.u32 [%__ck_block+{state.PENDING}], 1;"
    yield from _save_shared(layout)
    yield "exit;"


def _save_shared(layout: Layout) -> Lines:
    """Any thread may have exited by now, so the remaining threads claim a chunk at a time."""
    yield "$__ck_claim:"
    yield f"atom.add.u32 %__ck_position, [%__ck_block+{state.CURSOR}], {_CHUNK_BYTES};"
    yield "mov.u64 %__ck_thread, 0;"  # from here on, the size of the largest part
    for symbol, offset, size in _list_shared_parts(layout):
        yield "cvt.u64.u32 %__ck_at, %__ck_position;"
        yield f"add.u64 %__ck_end, %__ck_at, {_CHUNK_BYTES};"
        yield f"min.u64 %__ck_end, %__ck_end, {size};"
        yield f"max.u64 %__ck_thread, %__ck_thread, {size};"
        yield from _copy_variable(symbol, "%__ck_shared", offset, "1", is_saving=True)
    yield "cvt.u64.u32 %__ck_at, %__ck_position;"
    yield "setp.lt.u64 %__ck_p, %__ck_at, %__ck_thread;"
    yield "@%__ck_p bra $__ck_claim;"


def _list_shared_parts(layout: Layout) -> Iterator[tuple[Symbol, int, str]]:
    offset = 0
    for symbol in layout.shared:
        yield symbol, offset, str(symbol.variable.size)
        offset += symbol.variable.size
    if layout.dynamic:
        yield layout.dynamic, offset, "%__ck_dynamic"


def _copy_locals(layout: Layout, is_saving: bool) -> Lines:
    offset = layout.local_offset
    for symbol in layout.local:
        yield "mov.u64 %__ck_at, 0;"
        yield f"mov.u64 %__ck_end, {symbol.variable.size};"
        yield from _copy_variable(symbol, "%__ck_record", offset, "1", is_saving)
        offset += symbol.variable.size


def _copy_variable(
    symbol: Symbol, base_register: str, offset: int, step: str, is_saving: bool
) -> Lines:
    """Copies every `step`th byte of a variable, from %__ck_at up to %__ck_end."""
    variable = f".{symbol.variable.space}.u8", "[%__ck_a]"
    saved = ".u8", f"[%__ck_b+{offset}]"
    (load, source), (store, target) = (variable, saved) if is_saving else (saved, variable)
    yield "{"
    yield "$__ck_copy:"
    yield '.pragma "nounroll";'
    yield "setp.ge.u64 %__ck_p, %__ck_at, %__ck_end;"
    yield "@%__ck_p bra $__ck_copied;"
    yield f"mov.u64 %__ck_a, {symbol.name};"
    yield "add.u64 %__ck_a, %__ck_a, %__ck_at;"
    yield f"add.u64 %__ck_b, {base_register}, %__ck_at;"
    yield f"ld{load} %__ck_word, {source};"
    yield f"st{store} {target}, %__ck_word;"
    yield f"add.u64 %__ck_at, %__ck_at, {step};"
    yield "bra $__ck_copy;"
    yield "$__ck_copied:"
    yield "}"


def _relocate(slot: Slot, operation: str) -> Lines:
    register, bits = slot.register.name, slot.register.variable.bits
    for base, coefficient in slot.relocation.items():
        yield from _load_base(base)
        yield f"mul.lo.s64 %__ck_a, %__ck_a, {coefficient};"
        if bits == 32:
            yield "cvt.u32.u64 %__ck_word, %__ck_a;"
        yield f"{operation}.s{bits} {register}, {register}, %__ck_{'word' if bits == 32 else 'a'};"


def _save_register(slot: Slot) -> Lines:
    register, address = slot.register, f"[%__ck_record+{slot.offset}]"
    yield from _relocate(slot, "sub")
    if register.variable.type == "pred":
        yield f"selp.u32 %__ck_word, 1, 0, {register.name};"
        yield f"st.u8 {address}, %__ck_word;"
    else:
        yield f"st.b{register.variable.bits} {address}, {register.name};"


def _restore_register(slot: Slot) -> Lines:
    register, address = slot.register, f"[%__ck_record+{slot.offset}]"
    if register.variable.type == "pred":
        yield f"ld.u8 %__ck_word, {address};"
        yield f"setp.ne.u32 {register.name}, %__ck_word, 0;"
    else:
        yield f"ld.b{register.variable.bits} {register.name}, {address};"
    yield from _relocate(slot, "add")
