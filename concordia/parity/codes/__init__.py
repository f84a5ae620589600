"""Erasure codes: the field, the XOR programs, and their host and GPU back ends."""
