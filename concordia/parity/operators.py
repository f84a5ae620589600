"""A code's kernels as operators of the resident worker. See docs/parity.md."""

import operator
from collections.abc import Iterable
from typing import Any

from concordia.parity.codes import gpu, programs
from concordia.parity.codes.code import Code, check_outputs


class Operator:
    """Encodes, or rebuilds the data shards in `lost`. It writes its results in place."""

    def __init__(self, code: Code, name: str, lost: Iterable[int] | None = None) -> None:
        self.name, self._shard_count = name, code.data + code.parity
        missing = tuple(range(code.data, self._shard_count))
        if lost is not None:
            missing = tuple(sorted({operator.index(shard) for shard in lost}))
            if (
                not 0 < len(missing) <= code.parity
                or missing[0] < 0
                or missing[-1] >= self._shard_count
            ):
                raise ValueError(
                    f"lost is {list(missing)}, not 1 to {code.parity} of {self._shard_count} shards"
                )
            if missing[0] >= code.data:
                raise ValueError("no data shard is lost: encode again to recompute the parity")
        self._programs = programs.list_programs(code.scheme, code.data, code.parity, missing)

    @property
    def source(self) -> str:
        """For `Worker.install`, with `name`."""
        lines, calls = [], []
        for index, program in enumerate(self._programs):
            lines.append(f"namespace part{index} {{\n{gpu.generate_source(program, 'operator')}}}")
            calls.append(f"  done = part{index}::process_stripes(argument, done);")
        return "\n".join([*lines, f"OPERATOR({self.name}) {{", "  uint64_t done = 0;", *calls, "}"])

    def task(self, shards: Iterable[Any]) -> list[int]:
        """Returns the 64-bit words that the operator's argument must point to."""
        buffers = check_outputs(shards, self._shard_count, [], "shards")
        return [*(buffer.address for buffer in buffers), buffers[0].size]
