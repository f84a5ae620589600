"""The state of the global random generators of Python, NumPy and torch."""

import random
from itertools import pairwise
from typing import Any

import numpy as np
import torch

MAX_USER_SEED = 1 << 32  # torch seeds itself with 53 or 64 random bits
_WORD_MASK = 0xFFFFFFFF
_STATE_WORD_COUNT = 624  # of the Mersenne Twister
_MAX_REWOUND_BLOCKS = 256  # of that many words


def capture_state(gpu: torch.device | None = None) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    kind, key, *numpy_fields = np.random.get_state()
    return {
        "python": (version, torch.from_numpy(np.array(words, np.uint32)), gauss),
        "numpy": (kind, torch.from_numpy(key), *numpy_fields),
        "cpu": torch.get_rng_state(),
        "gpu": torch.cuda.get_rng_state(gpu) if gpu and gpu.type == "cuda" else None,
    }


def restore_state(state: dict[str, Any], gpu: torch.device | None = None) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    kind, key, *numpy_fields = state["numpy"]
    np.random.set_state((kind, key.numpy(), *numpy_fields))
    torch.set_rng_state(state["cpu"])
    if state["gpu"] is not None and gpu and gpu.type == "cuda":
        torch.cuda.set_rng_state(state["gpu"], gpu)


def is_torch_seeded() -> bool:
    """Returns whether the program chose torch's seed, which is otherwise random in each process."""
    seed = torch.initial_seed()
    if seed < MAX_USER_SEED:
        return True
    # `manual_seed` and `seed` also seed CUDA, or queue that with a traceback until it initializes.
    if queued_call := torch.cuda._lazy_seed_tracker.manual_seed_all_cb:
        return not any(", in seed\n" in frame for frame in queued_call[1][-3:])
    return bool(torch.cuda.is_initialized() and torch.cuda.initial_seed() == seed)


def is_numpy_seeded() -> bool:
    """`np.random.seed` discards the seed sequence that the global generator was created with."""
    return np.random.get_bit_generator().seed_seq is None


def find_python_seed() -> int | None:
    """Returns the argument of `random.seed` if it was an integer below 2**32, and otherwise None.

    Python does not record it, but the Mersenne Twister's seeding and its steps are invertible.
    The search ends `_MAX_REWOUND_BLOCKS` blocks of output before the current state.
    """
    words = list(random.getstate()[1][:_STATE_WORD_COUNT])
    for _ in range(_MAX_REWOUND_BLOCKS + 1):
        seed = _invert_seeding(words)
        if list(random.Random(seed).getstate()[1][1:_STATE_WORD_COUNT]) == words[1:]:
            return seed
        _rewind_block(words)
    return None


def _invert_seeding(words: list[int]) -> int:
    """Returns the one-word key from which `init_by_array` computes words 2 to 4 of this state."""

    def mix_word(word: int, multiplier: int) -> int:
        return (word ^ word >> 30) * multiplier & _WORD_MASK

    initial_word = 19650218
    for index in range(1, 5):
        initial_word = (mix_word(initial_word, 1812433253) + index) & _WORD_MASK
    third, fourth = (
        ((word + index) & _WORD_MASK) ^ mix_word(previous, 1566083941)
        for index, (previous, word) in enumerate(pairwise(words[2:5]), start=3)
    )
    return (fourth - (initial_word ^ mix_word(third, 1664525))) & _WORD_MASK


def _rewind_block(words: list[int]) -> None:
    """Inverts one twist in place, except for the low 31 bits of word 0."""
    for index in reversed(range(_STATE_WORD_COUNT)):
        twisted = words[index] ^ words[(index + 397) % _STATE_WORD_COUNT]
        joined = (twisted ^ 0x9908B0DF) << 1 | 1 if twisted >> 31 else twisted << 1
        words[index] = joined & 0x80000000
        # The last word was computed from the new word 0, whose low bits the previous call lost.
        following = (index + 1) % _STATE_WORD_COUNT
        words[following] = words[following] & 0x80000000 | joined & 0x7FFFFFFF


def has_torch_drawn(device: torch.device) -> bool:
    """Returns whether the host's or `device`'s generator has advanced since it was seeded."""
    initial_state = torch.Generator().manual_seed(torch.initial_seed()).get_state()
    if not torch.equal(initial_state, torch.get_rng_state()):
        return True
    return device.type == "cuda" and bool(torch.cuda.default_generators[device.index].get_offset())


def get_torch_seed(state: dict[str, Any]) -> int:
    return int(torch.Generator().set_state(state["cpu"]).initial_seed())


def is_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Compares the host's generators in two results of `capture_state`."""
    return bool(
        torch.equal(first["cpu"], second["cpu"])
        and torch.equal(first["python"][1], second["python"][1])
        and torch.equal(first["numpy"][1], second["numpy"][1])
        and first["numpy"][2:] == second["numpy"][2:]
    )
