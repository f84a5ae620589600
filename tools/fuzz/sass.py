"""Fuzzes what reads fatbins, cubins and host binaries, and the patcher. Needs atheris.

Usage: python -m tools.fuzz.sass DIRECTORY_OF_IMAGES -max_total_time=60

libFuzzer adds the inputs that it finds to the directory, so give it a copy.
"""

import sys
from contextlib import suppress

import atheris  # type: ignore[import-not-found,import-untyped,unused-ignore]

with atheris.instrument_imports(include=["sass_patch", "concordia.proprietary_libraries"]):
    from concordia import proprietary_libraries
    from concordia.errors import RequestRejectedError
    from sass_patch.elf import Elf
    from sass_patch.errors import ImageError
    from sass_patch.hooks import patch
    from sass_patch.host import find_fatbins
    from sass_patch.variables import module_state


def check_image(image: bytes) -> None:
    with suppress(ImageError, RequestRejectedError):
        list(find_fatbins(image))
        proprietary_libraries.check_binary(Elf(image))
    with suppress(ImageError):
        module_state(image, 90)
    try:
        patched = patch(image, 90, 0x1000, untried=True)
    except ImageError:
        return
    # The output is still an image, with the same kernels.
    repatched = patch(patched.image, 90, 0x1000, untried=True)
    assert [each.name for each in repatched.kernels] == [each.name for each in patched.kernels]


if __name__ == "__main__":
    atheris.Setup(sys.argv, check_image)
    atheris.Fuzz()
