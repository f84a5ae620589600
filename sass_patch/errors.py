"""The exception for invalid input, and the bounds check that raises it."""

Buffer = bytes | bytearray | memoryview


class ImageError(ValueError):
    """An image is malformed, truncated or exceeds a limit, at byte `offset`."""

    def __init__(self, problem: str, offset: int) -> None:
        super().__init__(problem, offset)
        self.problem = problem
        self.offset = offset

    def __str__(self) -> str:
        return f"offset {self.offset:#x}: {self.problem}"


def get_slice(data: Buffer, offset: int, size: int, description: str) -> memoryview:
    """Returns `size` bytes at `offset` without copying. `description` names them in the error."""
    if offset + size > len(data):
        raise ImageError(
            f"{description} ({size} bytes) runs past the end at {len(data):#x}", offset
        )
    return memoryview(data)[offset : offset + size]
