"""Fuzzers and randomized fault injection. None needs a GPU."""
