"""Erasure codes over raw bytes, in host memory and on a GPU. See docs/parity.md."""

from concordia.parity.codes.code import Code

__all__ = ["Code"]
