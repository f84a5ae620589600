"""The parts of `concordia.parity.kv`: chunks, their redundancy and their repair."""
