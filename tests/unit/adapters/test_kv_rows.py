"""The KV handler without a GPU: KVPool launches its source on the host, and NVRTC compiles it."""

import random
import zlib

import pytest
import torch
from concordia_retry.errors import UnsupportedError
from concordia_retry.kv_pool import MAX_OUTPUT_COUNT, NO_BLOCK, KVPool, get_layout_macros

from jit_handlers.compiler import SOURCES, compile_cached
from sass_patch.cubin import Cubin
from sass_patch.kernels import read_kernels
from tests.support.kv_rows import install_host_driver

# Physical orders of layer, block, head, token (N) and content, from the outermost.
ORDERS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
SIZES = {"L": 3, "B": 6, "H": 2, "N": 4, "C": 16}
GRANULE_BYTES, GUARD_BYTES, GUARD_VALUE = 2 << 20, 256, 0xA5
MAX_TOKEN_COUNT = 32


def view_layers(memory, order, sizes):
    """A view of `memory` with shape (layers, blocks, heads, tokens, content)."""
    physical = memory.view([sizes[name] for name in order])
    return physical.permute([order.index(name) for name in "LBHNC"])


class Cache:
    """A KV cache of bfloat16 with its KVPool. `block_size` is the scheduler's."""

    def __init__(self, order="LBNHC", block_size=4, group_count=1, sizes=SIZES):
        self.block_size, self._kernel_block_size = block_size, sizes["N"]
        self.slot_count = sizes["B"] * sizes["N"]
        self.block_count = self.slot_count // block_size
        page_bytes = block_size * sizes["H"] * sizes["C"] * 2
        byte_count = sizes["L"] * self.block_count * page_bytes
        self.allocation = torch.full([byte_count + 2 * GUARD_BYTES], GUARD_VALUE, dtype=torch.uint8)
        self.memory = self.allocation[GUARD_BYTES:-GUARD_BYTES].zero_()
        self._layers = view_layers(self.memory.view(torch.int16), order, sizes)
        # vLLM pads each group's row of slots, and lists a layer again for each group that has it.
        padded_slots = torch.zeros(group_count, MAX_TOKEN_COUNT + 3, dtype=torch.int64)
        self._slot_mappings = padded_slots[:, :MAX_TOKEN_COUNT]
        kv_caches = list(self._layers.view(torch.bfloat16)) * group_count
        self.pool = KVPool(kv_caches, self._slot_mappings, self.block_count, block_size, page_bytes)
        self._generator = torch.Generator().manual_seed(0)

    @property
    def records(self):
        """The hash and the step number of each slot."""
        table = self.pool._table
        start = -table.data_ptr() % GRANULE_BYTES
        return table[start:].view(torch.int64)[: 2 * self.slot_count].view(-1, 2)

    def get_row(self, slot):
        block, token = divmod(slot, self._kernel_block_size)
        return self._layers[:, block, :, token]

    def fill_row(self, slot):
        self.get_row(slot).random_(1, 1 << 15, generator=self._generator)

    def copy_rows(self):
        return torch.stack([self.get_row(slot) for slot in range(self.slot_count)])

    def record_step(self, step_number, *slots_by_group, outputs=(), checksum_address=0):
        token_count = len(slots_by_group[0])
        self._slot_mappings[:, :token_count] = torch.tensor(list(map(list, slots_by_group)))
        self.pool.fingerprint_step(step_number, token_count, outputs, checksum_address)

    def write_step(self, step_number, *slots_by_group, **keywords):
        for slots in slots_by_group:
            for slot in slots:
                if 0 <= slot < self.slot_count:
                    self.fill_row(slot)
        self.record_step(step_number, *slots_by_group, **keywords)

    def write_all_rows(self):
        self.write_step(1, range(self.slot_count))

    def check_rows(self, accepted_step_number, damaged=(), empty=()):
        """Verifies the pool, and asserts that only the slots given are reported and cleared."""
        expected_rows = self.copy_rows()
        expected_rows[[*damaged, *empty]] = 0
        unusable_ids = sorted({slot // self.block_size for slot in (*damaged, *empty)})
        damaged_count = len({slot // self.block_size for slot in damaged})
        assert self.pool.verify_rows(accepted_step_number) == (unusable_ids, damaged_count)
        assert torch.equal(self.copy_rows(), expected_rows)
        guards = torch.cat([self.allocation[:GUARD_BYTES], self.allocation[-GUARD_BYTES:]])
        assert (guards == GUARD_VALUE).all()


@pytest.fixture(autouse=True)
def host_driver(monkeypatch):
    install_host_driver(monkeypatch)


@pytest.fixture(
    params=[(order, block_size) for order in ORDERS for block_size in (4, 8)],
    ids=lambda parameter: "{}-{}".format(*parameter),
)
def cache(request):
    """Each order, with one or two of the kernel's blocks in a block of the scheduler."""
    return Cache(*request.param)


def test_written_rows_verify(cache):
    slots = random.Random(0).sample(range(cache.slot_count), cache.slot_count)
    cache.write_step(1, slots[:17])
    cache.write_step(2, slots[17:])
    cache.write_step(3, slots[:1])
    cache.check_rows(3)
    cache.check_rows(3)


def test_copied_blocks_verify_only_in_their_own_slots(cache):
    pool, size = cache.pool, cache.block_size
    cache.write_step(1, range(cache.slot_count))
    expected = cache.copy_rows()
    buffer = torch.zeros(3 * pool.copied_block_bytes + 1, dtype=torch.uint8)
    pool.read_blocks([2, 0, 1], buffer)
    cache.memory.zero_()
    pool.clear_records()
    pool.write_blocks([2, NO_BLOCK, 0], buffer)
    assert pool.verify_rows(1) == ([0, 1, *range(3, cache.block_count)], 1)
    assert cache.copy_rows()[2 * size : 3 * size].equal(expected[2 * size : 3 * size])
    assert not buffer[-1]


def test_a_block_is_usable_only_when_all_its_rows_are_written(cache):
    cache.write_step(1, range(9))
    cache.check_rows(1, empty=range(9, cache.slot_count))
    cache.write_step(2, range(9, 16))
    cache.check_rows(2, empty=range(16, cache.slot_count))


def test_a_flipped_bit_marks_its_block_and_clears_its_row(cache):
    cache.write_all_rows()
    generator, byte_count = random.Random(1), len(cache.memory)
    for offset in 0, byte_count - 1, *generator.sample(range(byte_count), 10):
        rows = cache.copy_rows()
        cache.memory[offset] ^= 1 << generator.randrange(8)
        (slot,) = (cache.copy_rows() != rows).flatten(1).any(1).nonzero().flatten().tolist()
        cache.check_rows(1, damaged=[slot])
        cache.write_step(1, [slot])


def test_every_word_of_a_row_is_covered(cache):
    cache.write_all_rows()
    words = cache.get_row(0)[..., ::4].shape  # the hash takes 8 bytes at a time
    indices = torch.ones(words).nonzero().tolist()
    assert len(indices) == cache.slot_count
    for slot, (layer, head, word) in enumerate(indices):
        cache.get_row(slot)[layer, head, 4 * word + slot % 4] ^= 1 << slot % 15
    cache.check_rows(1, damaged=range(cache.slot_count))


def test_rows_of_steps_after_the_accepted_step_are_cleared(cache):
    cache.write_all_rows()
    cache.write_step(2, [0, 1])
    cache.write_step(3, [9])
    cache.write_step(4, [10, 23])
    cache.check_rows(2, empty=[9, 10, 23])
    cache.check_rows(4, empty=[9, 10, 23])  # a later step's number does not make them valid


def test_garbage_in_rows_that_no_step_wrote_is_cleared(cache):
    cache.write_step(1, range(8))
    cache.fill_row(8)
    cache.get_row(23)[-1, -1, -1] = 1
    cache.check_rows(1, damaged=[8, 23], empty=range(9, 23))
    cache.check_rows(1, empty=range(8, 24))


def test_zeroed_memory_never_verifies_as_written(cache):
    slots = range(cache.slot_count)
    cache.check_rows(1, empty=slots)
    cache.write_all_rows()
    cache.memory.zero_()
    cache.check_rows(1, damaged=slots)
    cache.write_all_rows()
    cache.records.zero_()
    cache.check_rows(1, damaged=slots)
    cache.write_all_rows()
    cache.memory.zero_()
    cache.records.zero_()
    cache.check_rows(1, empty=slots)


def test_a_row_of_zeros_that_a_step_wrote_verifies(cache):
    cache.record_step(1, range(cache.slot_count))
    cache.check_rows(1)


@pytest.mark.parametrize("swaps_records", [False, True])
def test_swapped_rows_are_damaged(cache, swaps_records):
    cache.write_all_rows()
    rows = cache.copy_rows()
    cache.get_row(2).copy_(rows[19])
    cache.get_row(19).copy_(rows[2])
    if swaps_records:
        cache.records[[2, 19]] = cache.records[[19, 2]]
    cache.check_rows(1, damaged=[2, 19])


def test_a_row_with_permuted_contents_is_damaged(cache):
    cache.write_all_rows()
    # Layers, heads, a head's two vectors, and a vector's two words.
    for slot, dimension in (0, 0), (7, 1), (8, 2), (16, 3):
        row = cache.get_row(slot).unflatten(2, (2, 2, 4))
        row.copy_(row.flip(dimension))
    cache.check_rows(1, damaged=[0, 7, 8, 16])


def test_a_damaged_record_clears_its_row(cache):
    cache.write_step(2, range(cache.slot_count))
    cache.write_step(7, [23])
    cache.records[0, 0] ^= 1 << 40
    cache.records[9, 1] = 1
    cache.records[23, 1] = 2  # as if its step had been accepted
    cache.check_rows(2, damaged=[0, 9, 23])


def test_padding_slots_are_ignored(cache):
    cache.write_step(1, [-1, *range(8), cache.slot_count, -1, 1 << 40, -(1 << 63)])
    assert cache.pool._table.view(torch.int64).count_nonzero() == 2 * 8
    cache.check_rows(1, empty=range(8, cache.slot_count))


def test_slots_of_an_earlier_longer_step_are_not_recorded_again(cache):
    cache.write_all_rows()
    cache.fill_row(1)
    cache.fill_row(17)
    output, checksum = torch.ones(1), torch.zeros(1, dtype=torch.int32)
    cache.write_step(2, [0], outputs=[output], checksum_address=checksum.data_ptr())
    cache.check_rows(2, damaged=[1, 17])


@pytest.mark.parametrize("order", ORDERS)
def test_each_kv_cache_group_has_its_own_slots(order):
    cache = Cache(order, group_count=3)
    cache.write_step(1, range(4), range(16, 20), [8, 9, -1, -1])
    cache.get_row(17)[1, 1, 5] ^= 1
    cache.check_rows(1, damaged=[17], empty=[*range(4, 8), *range(10, 16), *range(20, 24)])


def test_step_numbers_have_64_bits():
    cache = Cache()
    cache.write_step(1 << 32, range(cache.slot_count))
    cache.write_step((1 << 32) + 1, [5])
    cache.check_rows(1 << 32, empty=[5])


@pytest.mark.parametrize("order", ["LBNHC", "LBHNC"])
def test_rows_longer_than_a_thread_block(order):
    cache = Cache(order, sizes={"L": 28, "B": 4, "H": 8, "N": 4, "C": 256})
    cache.write_step(1, range(12))
    cache.get_row(0)[0, 0, 0] ^= 1
    cache.get_row(5)[-1, -1, -1] ^= 1
    cache.get_row(15)[13, 5, 77] = 1
    cache.check_rows(1, damaged=[0, 5, 15], empty=[12, 13, 14])


def test_address_ranges_hold_the_cache_and_whole_granules_of_records():
    cache = Cache(group_count=2)
    cache_range = cache.allocation.data_ptr(), cache.allocation.nbytes
    ((address, size),) = set(cache.pool.address_ranges) - {cache_range}
    assert len(cache.pool.address_ranges) == 2
    cache.write_all_rows()
    assert cache.records.all()
    assert address <= cache.records.data_ptr() <= address + size - GRANULE_BYTES


@pytest.mark.parametrize("byte_value", [None, 0, 255])
@pytest.mark.parametrize(
    "sizes",
    [(0,), (1, 2, 3, 31, 32), (511, 512, 513), (5552, 5553, 65520, 65521, 65522), (400_003, 0, 7)],
    ids=str,
)
def test_checksums_equal_zlibs_adler32(sizes, byte_value):
    cache, generator = Cache(group_count=2), torch.Generator().manual_seed(2)
    outputs = [torch.empty(size, dtype=torch.uint8).random_(generator=generator) for size in sizes]
    if byte_value is not None:
        outputs = [each.fill_(byte_value) for each in outputs]
    checksums = torch.full([MAX_OUTPUT_COUNT + 1], 7, dtype=torch.uint32)
    cache.record_step(1, [], [], outputs=outputs, checksum_address=checksums.data_ptr())
    expected = [zlib.adler32(each.numpy()) for each in outputs]
    assert checksums.tolist() == expected + [7] * (len(checksums) - len(sizes))


def test_one_launch_records_rows_and_checksums_outputs():
    cache, checksums = Cache(), torch.zeros(2, dtype=torch.uint32)
    outputs = [torch.arange(9)[2:].view(-1, 1), torch.linspace(-9, 0, 35).view(7, 5)]
    cache.write_step(1, range(24), outputs=outputs, checksum_address=checksums.data_ptr())
    assert checksums.tolist() == [zlib.adler32(each.numpy()) for each in outputs]
    cache.check_rows(1)


def create_layer(*shape):
    return torch.zeros(shape or (6, 2, 4, 16), dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("layers", "block_size", "page_bytes", "message"),
    [
        ([create_layer(), create_layer(6, 1, 4, 32)], 4, 256, "differ in shape"),
        ([create_layer(), create_layer(6, 4, 2, 16).transpose(1, 2)], 4, 256, "differ in shape"),
        ([create_layer(2, 6, 4, 2, 8)], 4, 256, r"shape \(2, 6, 4, 2, 8\)"),
        ([create_layer(6, 4, 32)], 4, 256, r"shape \(6, 4, 32\)"),
        ([create_layer(6, 2, 16, 4).transpose(2, 3)], 4, 256, r"strides \(128, 64, 1, 4\)"),
        ([create_layer(6, 2, 4, 12)], 4, 192, "not aligned"),
        ([create_layer(6, 2, 4, 24)[..., 4:20]], 4, 256, "not aligned"),
        ([create_layer()], 4, 272, "272 bytes is not 4 rows of 64 bytes"),
        ([create_layer()], 6, 384, "384 bytes is not 6 rows"),
    ],
)
def test_unsupported_layouts_are_refused(layers, block_size, page_bytes, message):
    slot_mappings = torch.zeros(1, MAX_TOKEN_COUNT, dtype=torch.int64)
    with pytest.raises(UnsupportedError, match=message):
        KVPool(layers, slot_mappings, 24 // block_size, block_size, page_bytes)


@pytest.mark.parametrize("order", ["LBNHC", "LHBNC"])
@pytest.mark.parametrize(
    ("layer_count", "block_count"), [(28, 73_000), (36, 49_000)], ids=["0.6B", "8B"]
)
def test_nvrtc_compiles_the_handler_without_stack_use(layer_count, block_count, order):
    sizes = {"L": layer_count, "B": block_count, "H": 8, "N": 16, "C": 256}
    memory = torch.empty(list(sizes.values()), dtype=torch.bfloat16, device="meta")
    macros = get_layout_macros(list(view_layers(memory, order, sizes)))
    built = compile_cached(SOURCES / "kv_rows.cu", 90, macros, relocatable=False)
    assert {each.name: each.stack_bytes for each in read_kernels(Cubin(built.cubin))} == {
        "concordia_copy_rows": 0,
        "concordia_fingerprint_step": 0,
        "concordia_scrub": 0,
        "concordia_verify_kv": 0,
    }
