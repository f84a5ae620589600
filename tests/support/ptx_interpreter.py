"""An interpreter for integer PTX that interleaves threads in a seeded random order.

Each seed puts buffers, variables and address windows at other addresses, as a new process might.
Registers and memory start with random values, and an access to unallocated memory fails the test.
"""

import itertools
import operator
import random
from dataclasses import dataclass

import numpy as np

from ptx_rewriter import lexer, parse
from ptx_rewriter.flow import ControlFlowGraph
from ptx_rewriter.parser import parse_variables
from ptx_rewriter.syntax import Declaration
from tests.support.toolkit import read_kernel

CYCLES_PER_STEP = 499
MAX_RESIDENT_BLOCKS = 2
ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "neg")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": min,
    "max": max,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "rem": operator.mod,
    "mov": int,
    "cvt": int,
    "mad": lambda a, b, c: a * b + c,
    "selp": lambda a, b, condition: a if condition else b,
}


class TrapError(Exception):
    pass


class Memory:
    def __init__(self, rng, start):
        self.rng, self.next_address, self.allocations = rng, start, []

    def allocate(self, contents):
        data = bytearray(self.rng.randbytes(contents) if isinstance(contents, int) else contents)
        address = self.next_address
        self.allocations.append((address, data))
        self.next_address += (len(data) // 256 + 2) * 256
        return address

    def get_view(self, address, size):
        for start, data in self.allocations:
            if start <= address and address + size <= start + len(data):
                return memoryview(data)[address - start : address - start + size]
        raise AssertionError(f"access to {address:#x}, which is not allocated")


@dataclass
class Thread:
    values: dict
    memory: dict
    program_counter: int = 0
    barrier: tuple | None = None  # the register for the result, and its vote
    barrier_count: int = 0
    has_exited: bool = False


class Gpu:
    def __init__(self, seed, shared_start=0x400):
        self.rng = random.Random(seed)
        self.memory = Memory(self.rng, (0x7F00 + seed) << 32)
        self.windows = {"shared": (0x100 + seed) << 32, "local": (0x900 + seed) << 32, "global": 0}
        self.start_addresses = {"shared": shared_start, "local": 0xF000 + 256 * seed}
        self.allocate, self.get_view = self.memory.allocate, self.memory.get_view
        self.volatile_read_count = 0

    def read(self, address, size):
        return bytes(self.get_view(address, size))

    def write_word(self, address, value):
        self.get_view(address, 4)[:] = int(value).to_bytes(4, "little")

    def launch(self, ptx, name, grid, block, *arguments, dynamic_shared=0):
        return Launch(self, parse(ptx), name, grid, block, arguments, dynamic_shared)


class Launch:
    def __init__(self, gpu, module, name, grid, block, arguments, dynamic_shared):
        self.gpu, self.dynamic_shared = gpu, dynamic_shared
        self.grid, self.block = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]
        function = next(f for f in module.kernels if f.name == name)
        self.flow = ControlFlowGraph(function)
        self.operands = {
            index: instruction.split_operands()
            for index, instruction in self.flow.instructions.items()
        }
        statements = module.declarations + function.statements
        spans = [(each.start, each.end) for each in statements if isinstance(each, Declaration)]
        self.variables = [variable for span in spans for variable in parse_variables(module, *span)]
        self.parameters, self.addresses = Memory(gpu.rng, 0x210), {}
        declared = parse_variables(module, *function.parameter_span)
        for variable, value in zip(declared, arguments, strict=True):
            data = value if isinstance(value, bytes) else value.to_bytes(variable.size, "little")
            self.addresses[variable.name] = self.parameters.allocate(data)
        self.pending_blocks, self.blocks = _list_indices(self.grid), []
        self.clock = gpu.rng.getrandbits(32)

    def _allocate_variables(self, space, names):
        memory = Memory(self.gpu.rng, self.gpu.start_addresses[space])
        for variable in self.variables:
            if variable.space == space:
                names[variable.name] = memory.allocate(variable.size or self.dynamic_shared)
        return memory

    def _start_block(self, index):
        names = {**self.addresses, "%dynamic_smem_size": self.dynamic_shared}
        spaces = {"global": self.gpu.memory, "param": self.parameters}
        spaces["shared"] = self._allocate_variables("shared", names)
        threads = []
        for position in _list_indices(self.block):
            values = dict(names)
            special = {"ctaid": index, "nctaid": self.grid, "tid": position, "ntid": self.block}
            for register, triple in special.items():
                values |= {f"%{register}.{axis}": n for axis, n in zip("xyz", triple, strict=True)}
            threads.append(
                Thread(values, spaces | {"local": self._allocate_variables("local", values)})
            )
        return threads

    def run(self, steps=100_000):
        """Returns whether the launch has ended. In a step, most threads run one instruction."""
        for _ in range(steps):
            while self.pending_blocks and len(self.blocks) < MAX_RESIDENT_BLOCKS:
                self.blocks.append(self._start_block(self.pending_blocks.pop(0)))
            if not self.blocks:
                return True
            self.clock += CYCLES_PER_STEP
            for threads in self.blocks:
                for thread in threads:
                    if not thread.barrier and self.gpu.rng.random() < 0.9:
                        self._step(thread)
                threads[:] = [thread for thread in threads if not thread.has_exited]
                if all(thread.barrier for thread in threads):
                    result = all(thread.barrier[1] for thread in threads)
                    for thread in threads:
                        thread.values[thread.barrier[0]] = int(result)
                        thread.barrier, thread.barrier_count = None, thread.barrier_count + 1
            self.blocks = [threads for threads in self.blocks if threads]
        return False

    def _evaluate(self, thread, tokens):
        total, sign = 0, 1
        for token in tokens:
            if token == "-":
                sign = -1
            elif token == "%clock":
                total = self.clock % 2**32
            elif token[0].isdigit():
                total += sign * lexer.parse_integer(token)
            elif token not in "[+]":
                total += thread.values.setdefault(token, self.gpu.rng.getrandbits(32))
        return total

    def _get_view(self, thread, modifiers, address, size):
        space = next((m for m in modifiers if m in thread.memory), None)
        if not space:
            windows = self.gpu.windows
            space = next((s for s in windows if windows[s] >> 32 == address >> 32), "global")
            address -= windows[space]
        assert address % size == 0, "misaligned"
        return thread.memory[space].get_view(address % 2**64, size)

    def _step(self, thread):
        index, thread.program_counter = thread.program_counter, thread.program_counter + 1
        instruction = self.flow.instructions.get(index)
        if not instruction:
            thread.has_exited = index == self.flow.end
            return
        name, modifiers, operands = instruction.name, instruction.modifiers, self.operands[index]
        guard = instruction.guard
        if guard and self._evaluate(thread, [guard.lstrip("!")]) & 1 == (guard[0] == "!"):
            return
        if name == "bra":
            thread.program_counter = self.flow.jumps[index][0]
        elif name in ("ret", "exit"):
            thread.has_exited = True
        elif name == "trap":
            raise TrapError
        elif name in ("bar", "barrier"):
            is_reduction = "red" in modifiers
            vote = self._evaluate(thread, operands[-1]) & 1
            thread.barrier = (operands[0][0], vote) if is_reduction else ("", 0)
        elif name in ("ld", "st", "atom"):
            self._access_memory(thread, name, modifiers, operands)
        elif name not in ("membar", "nanosleep"):
            sources = [self._evaluate(thread, tokens) for tokens in operands[1:]]
            thread.values[operands[0][0]] = self._compute(name, modifiers, sources)

    def _access_memory(self, thread, name, modifiers, operands):
        data, address = (operands[1], operands[0]) if name == "st" else operands[:2]
        size, base = int(modifiers[-1][1:]) // 8, self._evaluate(thread, address)
        lanes = [[token] for token in data if token not in "{,}"] if data[0] == "{" else [data]
        self.gpu.volatile_read_count += "volatile" in modifiers
        for lane, tokens in enumerate(lanes):
            view = self._get_view(thread, modifiers, base + lane * size, size)
            if name == "st":
                new = self._evaluate(thread, tokens)
            else:
                new = int.from_bytes(view, "little", signed=modifiers[-1][0] == "s")
                addend = self._evaluate(thread, operands[2]) if name == "atom" else 0
                thread.values[tokens[0]], new = new, new + addend
            view[:] = (new % 256**size).to_bytes(size, "little")

    def _compute(self, name, modifiers, sources):
        if name == "cvta":
            window = self.gpu.windows[modifiers[-2]]
            return sources[0] + (-window if "to" in modifiers else window)
        kind = "b1" if modifiers[-1] == "pred" else modifiers[-1]
        bits = int(kind[1:])
        half = 2 ** (bits - 1) if kind[0] == "s" else 0
        typed = [(source + half) % 2**bits - half for source in sources]
        if name == "setp":
            result = getattr(operator, modifiers[0])(*typed[:2])
            return ARITHMETIC[modifiers[1]](result, sources[2] & 1) if sources[2:] else int(result)
        if name == "selp":
            typed[2] &= 1
        if "wide" in modifiers:
            typed[2:], bits = sources[2:], 2 * bits
        result = ARITHMETIC[name](*typed) >> (bits if "hi" in modifiers else 0)
        return result % 2 ** (int(modifiers[0][1:]) if name == "cvt" else bits)


def _list_indices(shape):
    return [index[::-1] for index in itertools.product(*map(range, shape[::-1]))]


ROTATE = read_kernel("ptx_rotate.cu")


def compute_rotate_result(blocks, rounds):
    """The expected output of ROTATE."""
    values = np.arange(4, dtype="u4") + 10 * np.arange(blocks, dtype="u4")[:, None]
    for step in range(rounds):
        values = 3 * np.roll(values, -1, axis=1) + step
    return values.tobytes()
