"""Interprets nvdisasm's listing of each stub for one thread. Timing is not modelled."""

import functools
import re

import pytest

from sass_patch.hooks import Control, Kind
from sass_patch.stubs import PERIOD_NS, WINDOW_NS
from tests.support.cubins import ADDRESS, get_code, get_cubin, get_listing, get_reports, hook_image

STACK_POINTER = 0xFFFDC0
START_NS = 5 * PERIOD_NS
TRAP = "BPT.TRAP 0x1"
each_arch = pytest.mark.parametrize("arch", [80, 90, 120])


hook_image_cached = functools.cache(hook_image)


class Thread:
    def __init__(self, arch, kernel, level="all"):
        patched = hook_image_cached(get_cubin(arch, 8), arch, level)
        self.sites = get_reports(patched)[kernel].sites
        self.original = get_listing(get_cubin(arch))[kernel]
        self.code = get_listing(patched.image)[kernel]
        self.state = {"RZ": 0}

    def run(self, site, time_ns, words=()):
        """Runs from `site` to its displaced instruction and returns that. Loads read `words`."""
        state, words, index = self.state, list(words), site.offset // 16

        def evaluate(operand):
            return int(operand, 16) if operand.startswith("0x") else state[operand]

        # The first instruction is not displaced but modelled, so that stub ends at its branch back.
        displaced = self.original[index] if site.offset else None
        while self.code[index] not in (displaced, TRAP):
            guard, operation, rest = re.match(r"(?:@(\S+) )?(\S+) ?(.*)", self.code[index]).groups()
            index += 1
            if guard and state[guard.lstrip("!")] == guard.startswith("!"):
                continue
            match operation, *rest.split(", "):
                case "BRA", target if evaluate(target) == site.offset + 16:
                    break
                case "BRA", target:
                    index = evaluate(target) // 16
                case "LDC", "RZ", _:
                    pass
                case "LDC" | "MOV" | "IMAD.MOV.U32", dest, *_, "c[0x0][0x28]" | "c[0x0][0x37c]":
                    state[dest] = STACK_POINTER
                case "CS2R.32", dest, "SR_GLOBALTIMERLO":
                    state[dest] = time_ns
                case "MOV" | "UMOV" | "R2UR", dest, source:
                    state[dest] = evaluate(source)
                case "LOP3.LUT", dest, a, b, "RZ", "0x3c", "!PT":
                    state[dest] = evaluate(a) ^ evaluate(b)
                case "LOP3.LUT", dest, "RZ", a, b, "RZ", "0xc0", "!PT":
                    state[dest] = bool(evaluate(a) & evaluate(b))
                case "SHF.L.U32", dest, a, b, "RZ":
                    state[dest] = evaluate(a) << evaluate(b) & 0xFFFFFFFF
                case "ISETP.GE.U32.AND", dest, "PT", a, b, "PT":
                    state[dest] = evaluate(a) >= evaluate(b)
                case "P2R", dest, "PR", a, mask:
                    bit = evaluate(mask).bit_length() - 1
                    state[dest] = evaluate(a) & ~evaluate(mask) | state[f"P{bit}"] << bit
                case "R2P", "PR", a, mask:
                    bit = evaluate(mask).bit_length() - 1
                    state[f"P{bit}"] = bool(evaluate(a) >> bit & 1)
                case "LDG.E.STRONG.SYS", dest, "[R0]" | "[UR0]" | "[RZ.U32+UR0]" as pair:
                    bank = "UR" if "UR" in pair else "R"
                    assert state[f"{bank}1"] << 32 | state[f"{bank}0"] == ADDRESS
                    state[dest] = words.pop(0)
                case _:
                    assert operation == "NOP"
        assert not words
        return self.code[index]

    def run_entry_hook(self, predicates):
        self.run(self.sites[0], START_NS + WINDOW_NS)
        self.state |= {f"P{n}": predicates for n in range(7)} | {"R0": 77}
        return self

    def get_kernel_registers(self):
        named = {"R0", *re.findall(r"\bP\d", " ".join(self.original))}
        return {name: self.state[name] for name in named}


@each_arch
def test_entry_reads_the_word_only_at_the_start_of_a_period(arch):
    thread = Thread(arch, "guarded", "entry")
    (entry,), first = thread.sites, thread.original[1]
    assert thread.run(entry, START_NS + WINDOW_NS) == first
    assert thread.run(entry, START_NS - 1) == first
    assert thread.run(entry, START_NS, [Control.PAUSE, Control.PAUSE, Control.RUN]) == first
    assert thread.state["R1"] == STACK_POINTER
    assert thread.run(entry, START_NS + WINDOW_NS - 1, [Control.PAUSE, Control.END]) == TRAP
    assert set(thread.state) == {"RZ", "R0", "R1", "P0"}


@each_arch
@pytest.mark.parametrize("predicates", [False, True])
@pytest.mark.parametrize("kernel", ["guarded", "calls", "asserts", "waits", "crowded"])
def test_later_hooks_read_once_a_period_and_preserve_registers(arch, kernel, predicates):
    for site in Thread(arch, kernel).sites[1:]:
        thread = Thread(arch, kernel).run_entry_hook(predicates)
        before, displaced = thread.get_kernel_registers(), thread.original[site.offset // 16]
        for time_ns, words in [
            (START_NS + PERIOD_NS - 1, []),
            (START_NS + PERIOD_NS, [Control.RUN]),
            (START_NS + PERIOD_NS + 999, []),
            (3, [Control.PAUSE, Control.PAUSE, Control.RUN]),  # the clock has wrapped
        ]:
            assert thread.run(site, time_ns, words) == displaced
            if site.kind is not Kind.EXIT:
                assert thread.get_kernel_registers() == before
                assert kernel != "asserts" or thread.state["R1"] == STACK_POINTER
        assert thread.run(site, START_NS, [Control.PAUSE, Control.END]) == TRAP


@each_arch
def test_a_kernel_with_calls_starts_with_its_stack_pointer(arch):
    thread = Thread(arch, "asserts")
    assert thread.sites[0].kind is Kind.ENTRY
    for time_ns, words in [(START_NS, [Control.RUN]), (START_NS + WINDOW_NS, [])]:
        thread.state["R1"] = 0
        thread.run(thread.sites[0], time_ns, words)
        assert thread.state["R1"] == STACK_POINTER


@pytest.mark.parametrize("arch", [90, 120])
def test_later_hooks_wait_for_a_pending_stack_pointer_load(arch):
    patched = hook_image_cached(get_cubin(arch, 8), arch, "all")
    old, new = (get_code(image, "asserts") for image in (get_cubin(arch), patched.image))
    for site in get_reports(patched)["asserts"].sites[1:]:
        waits = new.get_field(116, 6)[new.branch_targets[site.offset // 16]]
        assert waits == 1 << old.get_field(110, 3)[0]


@each_arch
def test_only_a_predicate_that_the_kernel_uses_is_saved(arch):
    for kernel, saved in ("calls", False), ("crowded", True):
        thread = Thread(arch, kernel)
        assert any("P2R" in line for line in thread.code[len(thread.original) :]) == saved


@each_arch
def test_parameters_are_fetched_before_the_jump_and_never_past_their_end(arch):
    start = {80: 0x160, 90: 0x210, 120: 0x380}[arch]

    def list_prefetch_offsets(kernel):
        found = re.findall(r"LDC RZ, c\[0x0\]\[(\w+)\]", " ".join(Thread(arch, kernel).code))
        return [int(offset, 16) - start for offset in found if int(offset, 16) >= start]

    assert Thread(arch, "guarded").code[0] == f"LDC RZ, c[0x0][{start:#x}]"
    assert list(map(list_prefetch_offsets, ["nothing", "guarded", "wide"])) == [[], [0], [0, 256]]
