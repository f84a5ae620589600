"""Finds the state that a program's code keeps outside its memory."""

import mmap

from interpose.protocol import Descriptor
from sass_patch.errors import ImageError
from sass_patch.variables import module_state


class UnsupportedImageError(Exception):
    """A program that runs this image cannot be recovered."""


def list_mutable_variables(image: Descriptor, size: int, architecture: int) -> list[str]:
    """The variables that kernels can change. Only the host writes `__constant__` ones, and the
    shim tracks those once their addresses are queried."""
    try:
        state = module_state(
            memoryview(mmap.mmap(image.fd, size, prot=mmap.PROT_READ)), architecture
        )
    except ImageError as error:
        raise UnsupportedImageError(
            f"the program loads code that cannot be read: {error}"
        ) from None
    if state.uses_heap:
        raise UnsupportedImageError("kernels allocate from the device heap")
    return [variable.name for variable in state.variables if not variable.constant]
