"""layout.h, for Python."""

from pathlib import Path
from typing import Any

from cffi import FFI

ffi: Any = FFI()
ffi.cdef((Path(__file__).parent / "layout.h").read_text())
_constants = ffi.dlopen(None)

RING_TASKS: int = _constants.RING_TASKS
OPERATOR_SLOTS: int = _constants.OPERATOR_SLOTS
TAG_SHIFT: int = _constants.TAG_SHIFT
MAX_PUBLISHED_PAGES: int = _constants.MAX_PUBLISHED_PAGES
PAGE_BYTES: int = _constants.PAGE_BYTES
SPAN_PAGES: int = _constants.SPAN_PAGES
SPAN_BYTES = SPAN_PAGES * PAGE_BYTES
