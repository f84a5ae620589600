"""Which KV slots hold each request's tokens.

SGLang keeps this only in GPU memory: in the radix tree, `req_to_token` and the free list. A fault
can overwrite all three, so each accepted step adds its slots to this copy on the host.
"""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy

_UNUSABLE = numpy.iinfo(numpy.int64).max


class _Entry(NamedTuple):
    """At step `step_numbers[i]`, slot `slots[i]` held the KV of the request's token i."""

    slots: "array[int]"
    step_numbers: "array[int]"


class SlotHistory:
    def __init__(self, slot_count: int) -> None:
        self._write_step_numbers = numpy.full(slot_count, _UNUSABLE)
        self._entries: WeakKeyDictionary[Any, _Entry] = WeakKeyDictionary()

    def record_writes(self, slots: Any, step_number: int) -> None:
        self._write_step_numbers[slots] = step_number

    def record_prefill(self, request: Any, slots: Any, step_number: int) -> None:
        """`slots` is an array with the slot of each token so far, the cached prefix included."""
        slot_array = array("q", slots.astype(numpy.int64).tobytes())
        self._entries[request] = _Entry(slot_array, array("q", [step_number]) * len(slots))

    def record_decode(self, requests: Sequence[Any], slots: Any, step_number: int) -> None:
        for request, slot in zip(requests, slots.tolist(), strict=True):
            entry = self._entries[request]
            entry.slots.append(slot)
            entry.step_numbers.append(step_number)

    def invalidate_slots(self, is_unusable: Any) -> None:
        """`is_unusable` has a boolean for each slot."""
        self._write_step_numbers[is_unusable] = _UNUSABLE

    def count_tokens(self, request: Any) -> int:
        entry = self._entries.get(request)
        return len(entry.slots) if entry else 0

    def get_intact_slots(self, request: Any) -> Any:
        """The slots of the longest prefix whose KV has been neither replaced nor invalidated."""
        entry = self._entries.get(request, ((), ()))
        slots, step_numbers = (numpy.array(each, numpy.int64) for each in entry)
        is_intact = self._write_step_numbers[slots] <= step_numbers
        return slots if is_intact.all() else slots[: is_intact.argmin()]
