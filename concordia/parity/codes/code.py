"""An erasure code's parameters, the validation of its shards, and the choice of back end."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from concordia.parity.codes import programs, shards
from concordia.parity.codes.programs import Scheme
from jit_handlers.arrays import Array

MAX_DATA_SHARDS, MAX_PARITY_SHARDS = 32, 16  # a kernel's size grows with their product
_REQUIRED_PARITY = {"xor": 1, "rdp": 2, "rs": None}


@dataclass(frozen=True)
class Code:
    """`parity` shards, from which any `parity` lost shards of the `data + parity` are rebuilt.

    A shard is a bytes-like object, a NumPy array or a torch tensor, and only its bytes count. On a
    GPU the work is queued on torch's current stream, and may be captured in a CUDA graph.
    """

    data: int = 8
    parity: int = 2
    scheme: Scheme = "rs"

    def __post_init__(self) -> None:
        if self.scheme not in _REQUIRED_PARITY:
            raise ValueError(f"the scheme is 'xor', 'rdp' or 'rs', not {self.scheme!r}")
        for name, max_count in (("data", MAX_DATA_SHARDS), ("parity", MAX_PARITY_SHARDS)):
            count = operator.index(getattr(self, name))
            if not 1 <= count <= max_count:
                raise ValueError(f"a code has 1 to {max_count} {name} shards, not {count}")
            object.__setattr__(self, name, count)  # NumPy integers would overflow
        if (required_parity := _REQUIRED_PARITY[self.scheme]) not in (None, self.parity):
            raise ValueError(
                f"the scheme {self.scheme!r} needs parity={required_parity}, not {self.parity}"
            )

    def encode(self, shards: Iterable[Any], out: Iterable[Any] | None = None) -> list[Any]:
        """The parity of the data shards: rows of uint8 of the same kind and size, or `out`."""
        all_shards = _require_count(shards, self.data, "data shards")
        if lost := [index for index, shard in enumerate(all_shards) if shard is None]:
            raise ValueError(f"shard {lost[0]} is None, and encoding needs all the data")
        return self._compute_shards(
            all_shards + [None] * self.parity, range(self.data, self.data + self.parity), out
        )

    def reconstruct(self, shards: Iterable[Any], out: Iterable[Any] | None = None) -> list[Any]:
        """The data shards, from all the data and parity shards with None for each that is lost.

        Survivors are returned as they are, and are trusted. The others have the survivors' dtype
        and shape, or are written to `out`: one buffer for each lost data shard.
        """
        all_shards = _require_count(
            shards, self.data + self.parity, "shards, with None for the lost"
        )
        lost = [index for index, shard in enumerate(all_shards) if shard is None]
        if len(lost) > self.parity:
            raise ValueError(f"shards {lost} are lost, and this code survives {self.parity}")
        results = iter(
            self._compute_shards(all_shards, [index for index in lost if index < self.data], out)
        )
        return [next(results) if shard is None else shard for shard in all_shards[: self.data]]

    def _compute_shards(
        self, all_shards: list[Any], requested: Sequence[int], out: Iterable[Any] | None
    ) -> list[Any]:
        inputs = {
            i: shards.describe_input(v, f"shard {i}")
            for i, v in enumerate(all_shards)
            if v is not None
        }
        first_shard = next(iter(inputs.values()))
        for index, shard in inputs.items():
            _require_match(shard, f"shard {index}", first_shard)
        if out is None:
            data = [shard for index, shard in inputs.items() if index < self.data]
            keep_type = len(data) < self.data and shards.have_same_type(data)
            results = [shards.allocate_like(first_shard, keep_type) for _ in requested]
        else:
            results = check_outputs(out, len(requested), list(inputs.values()), "out")
        if results:
            # A lost parity shard that is not requested keeps address 0, and no program accesses it.
            addresses = [0] * len(all_shards)
            for index, shard in (*inputs.items(), *zip(requested, results, strict=True)):
                addresses[index] = shard.address
            missing = tuple(index for index in range(len(all_shards)) if index not in inputs)
            for part in programs.plan_parts(
                self.scheme, self.data, self.parity, missing, first_shard.size
            ):
                _run_program(part, addresses, first_shard)
        return [shard.source for shard in results]


def _require_count(values: Iterable[Any], count: int, description: str) -> list[Any]:
    items = list(values)
    if len(items) != count:
        raise ValueError(f"expected {count} {description}, and got {len(items)}")
    return items


def _require_match(shard: Array, name: str, first_shard: Array) -> None:
    if shard.size != first_shard.size:
        raise ValueError(f"{name} has {shard.size:,} bytes, and the first has {first_shard.size:,}")
    if shard.gpu != first_shard.gpu:
        raise ValueError(f"{name} is {shard.location}, and the first is {first_shard.location}")


def check_outputs(values: Iterable[Any], count: int, inputs: list[Array], name: str) -> list[Array]:
    """Requires `count` writable buffers that match `inputs` in size and device and overlap none."""
    results: list[Array] = []
    for index, value in enumerate(_require_count(values, count, f"buffers in {name}")):
        shard = shards.describe_output(value, f"{name}[{index}]")
        _require_match(shard, f"{name}[{index}]", [*inputs, *results, shard][0])
        if any(map(shard.overlaps, inputs + results)):
            raise ValueError(f"{name}[{index}] overlaps another shard")
        results.append(shard)
    return results


def _run_program(part: programs.ProgramRange, addresses: list[int], shard: Array) -> None:
    """Imports the back end lazily, so that the GPU needs no numba and the host no CUDA."""
    if shard.gpu is None:
        from concordia.parity.codes import host

        host.run(part, addresses)
    else:
        from concordia.parity.codes import gpu

        gpu.run(part, addresses, shard.gpu, shard.get_current_stream())
