"""Fingerprints of a serving engine's KV pool, kept on the GPU by jit_handlers/kv_rows.cu."""

import ctypes
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from . import shim
from .errors import UnsupportedError

MAX_OUTPUT_COUNT, MAX_COPIED_BLOCK_COUNT = 5, 128
NO_BLOCK = -1  # a block id that a copy skips
_VECTOR_BYTES, _RECORD_BYTES, _THREAD_COUNT = 16, 16, 512
_STEP_WORD_COUNT = 5  # in `struct Step`, before its outputs
_SCRUB_WORD_COUNT = 5
WRITTEN, DAMAGED = 1, 3  # of `SlotState`
_GRANULE_BYTES = 2 << 20


class Verification(NamedTuple):
    unusable_block_ids: list[int]  # damaged, or not completely written by accepted steps
    damaged_block_count: int


def get_layout_macros(layers: Sequence[Any]) -> dict[str, int]:
    """`layers` are views of shape (blocks, heads, tokens, content), in any physical order."""
    first = layers[0]
    if any((each.shape, each.stride()) != (first.shape, first.stride()) for each in layers):
        raise UnsupportedError("the KV cache's layers differ in shape")
    if first.dim() != 4 or first.stride(3) != 1:
        raise UnsupportedError(
            f"the KV cache has shape {tuple(first.shape)} and strides {first.stride()}"
        )
    _, head_count, block_tokens, content_size = first.shape
    block_stride, head_stride, token_stride, _ = first.stride()
    if head_count == 1 or head_stride == content_size:  # a token's heads are adjacent
        head_count, head_stride, content_size = 1, 0, head_count * content_size
    lengths = {
        "HEAD_VECTORS": content_size,
        "HEAD_STRIDE": head_stride,
        "TOKEN_STRIDE": token_stride,
        "BLOCK_STRIDE": block_stride,
    }
    byte_counts = {name: length * first.element_size() for name, length in lengths.items()}
    addresses = [each.data_ptr() for each in layers]
    if any(value % _VECTOR_BYTES for value in (*byte_counts.values(), *addresses)):
        raise UnsupportedError(f"the KV cache's rows are not aligned to {_VECTOR_BYTES} bytes")
    return {
        "LAYER_COUNT": len(layers),
        "HEAD_COUNT": head_count,
        "BLOCK_TOKENS": block_tokens,
        **{name: value // _VECTOR_BYTES for name, value in byte_counts.items()},
    }


def _pack_parameters(*values: Any) -> Any:
    return (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))


def _get_kernel(module: ctypes.c_void_p, name: bytes) -> ctypes.c_void_p:
    kernel = ctypes.c_void_p()
    shim.get_driver_function("cuModuleGetFunction")(ctypes.byref(kernel), module, name)
    return kernel


class KVPool:
    """`kv_caches` has each layer's view. `slot_mappings` is the int64 tensor, of shape (KV cache
    groups, tokens), that holds each step's slots. A block of the scheduler has `block_size` tokens,
    and `page_bytes` in each layer. All work goes to the stream that is current now.
    """

    def __init__(
        self,
        kv_caches: Sequence[Any],
        slot_mappings: Any,
        block_count: int,
        block_size: int,
        page_bytes: int,
    ) -> None:
        layers = list({each.data_ptr(): each for each in kv_caches}.values())  # some share memory
        macros = get_layout_macros(layers)
        row_bytes = macros["HEAD_COUNT"] * macros["HEAD_VECTORS"] * _VECTOR_BYTES
        if row_bytes * block_size != page_bytes or block_size % macros["BLOCK_TOKENS"]:
            raise UnsupportedError(
                f"a KV page of {page_bytes} bytes is not {block_size} rows of {row_bytes} bytes"
            )
        self.block_count, self.slot_count = block_count, block_count * block_size
        self.copied_block_bytes = block_size * (len(layers) * row_bytes + _RECORD_BYTES)
        self._block_size, self._device = block_size, layers[0].device

        # The records fill whole granules. A granule that the baseline shared with them would be
        # rolled back, and old records could then match KV that was rolled back too.
        table_bytes = self.slot_count * _RECORD_BYTES
        self._table = torch.zeros(
            table_bytes + 2 * _GRANULE_BYTES, dtype=torch.uint8, device=self._device
        )
        table_address = -(-self._table.data_ptr() // _GRANULE_BYTES) * _GRANULE_BYTES
        storages = [each.untyped_storage() for each in (*layers, self._table)]
        self.address_ranges = sorted({(each.data_ptr(), each.nbytes()) for each in storages})
        self._states = torch.empty(self.slot_count, dtype=torch.uint8, device=self._device)

        words = [table_address, self.slot_count, *(each.data_ptr() for each in layers)]
        self._pool = (ctypes.c_uint64 * len(words))(*words)
        self._step = (ctypes.c_uint64 * (_STEP_WORD_COUNT + 2 * MAX_OUTPUT_COUNT))()
        self._step_parameters = _pack_parameters(self._pool, self._step)
        self._scrub = (ctypes.c_uint64 * _SCRUB_WORD_COUNT)()
        self._scrub_parameters = _pack_parameters(self._pool, self._scrub)

        module = self._module = ctypes.c_void_p()
        cubin = shim.compile_kv_handler(json.dumps(macros))
        shim.get_driver_function("cuModuleLoadData")(ctypes.byref(module), cubin)
        self._fingerprint_kernel = _get_kernel(module, b"concordia_fingerprint_step")
        self._verify_kernel = _get_kernel(module, b"concordia_verify_kv")
        self._scrub_kernel = _get_kernel(module, b"concordia_scrub")
        self._launch_kernel = shim.get_driver_function("cuLaunchKernel")
        self._stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        self._slot_words = slot_mappings.data_ptr(), slot_mappings.stride(0)
        self._group_count = slot_mappings.shape[0]

    def select_slots(self, slots: Any) -> None:
        """Replaces `slot_mappings`, for an engine with one group and a new tensor in each step."""
        self._slot_words = slots.data_ptr(), 0

    def fingerprint_step(
        self, step_number: int, token_count: int, outputs: Sequence[Any], checksum_address: int
    ) -> None:
        """Records the rows of the step's tokens, and writes the Adler-32 of each of up to
        MAX_OUTPUT_COUNT contiguous tensors to pinned memory at `checksum_address`.
        """
        words = [*self._slot_words, token_count, step_number, checksum_address]
        for tensor in outputs:
            words += tensor.data_ptr(), tensor.nbytes
        self._step[: len(words)] = words
        grid = token_count + len(outputs), self._group_count
        self._launch(self._fingerprint_kernel, grid, self._step_parameters)

    def verify_slots(self, accepted_step_number: int) -> Any:
        """Returns each slot's state. Clears rows that are damaged or of a later step."""
        values = ctypes.c_uint64(self._states.data_ptr()), ctypes.c_uint64(accepted_step_number)
        parameters = _pack_parameters(self._pool, *values)
        self._launch(self._verify_kernel, (self.slot_count, 1), parameters)
        return self._states.cpu().numpy()

    def verify_rows(self, accepted_step_number: int) -> Verification:
        """`verify_slots`, with its result by block."""
        states = self.verify_slots(accepted_step_number).reshape(self.block_count, -1)
        unusable_block_ids = (states != WRITTEN).any(axis=1).nonzero()[0].tolist()
        return Verification(unusable_block_ids, int((states == DAMAGED).any(axis=1).sum()))

    def launch_scrub(self, block_count: int, *fields: int) -> None:
        """`fields` are those of `struct Scrub`."""
        self._scrub[:] = list(fields)
        self._launch(self._scrub_kernel, (block_count, 1), self._scrub_parameters)

    def read_blocks(self, block_ids: Sequence[int], buffer: Any) -> None:
        """Copies rows and records to a byte tensor, which has `copied_block_bytes` for each id."""
        self._copy_blocks(block_ids, buffer, is_write=False)

    def write_blocks(self, block_ids: Sequence[int], buffer: Any) -> None:
        """The inverse of `read_blocks`. The rows are not verified."""
        self._copy_blocks(block_ids, buffer, is_write=True)

    def clear_records(self) -> None:
        """For a pool whose memory was replaced. A row without a record counts as damaged."""
        self._table.zero_()

    @cached_property
    def _copy_kernel(self) -> ctypes.c_void_p:
        return _get_kernel(self._module, b"concordia_copy_rows")

    def _copy_blocks(self, block_ids: Sequence[int], buffer: Any, is_write: bool) -> None:
        fields = buffer.data_ptr(), self._block_size, is_write  # of `struct Copy`
        copy = (ctypes.c_int64 * (len(fields) + MAX_COPIED_BLOCK_COUNT))(*fields, *block_ids)
        grid = self._block_size, len(block_ids)
        self._launch(self._copy_kernel, grid, _pack_parameters(self._pool, copy))

    def _launch(self, kernel: ctypes.c_void_p, grid: tuple[int, int], parameters: Any) -> None:
        self._launch_kernel(
            kernel, *grid, 1, _THREAD_COUNT, 1, 1, 0, self._stream, parameters, None
        )
