"""Hooks an image in the form that the driver would have run: SASS is never replaced by PTX."""

from typing import NamedTuple

from concordia import proprietary_libraries
from concordia.errors import RequestRejectedError
from ptx_rewriter import instrument, parse
from sass_patch import elf, fatbin, hooks
from sass_patch.cubin import Cubin
from sass_patch.errors import Buffer
from sass_patch.hooks import Level


class HookedImage(NamedTuple):
    image: Buffer
    kernel_count: int  # of kernels that have hooks
    is_ptx: bool


def hook_image(image: Buffer, arch: int, address: int, level: Level) -> HookedImage:
    """Raises RequestRejectedError if no kernel gets a hook, and ImageError or PtxError if `image`
    is malformed.
    """
    if image[:4] != fatbin.MAGIC:
        return _hook_module(image, arch, address, level)
    modules = {}
    for entry in fatbin.select_entries(fatbin.list_entries(image), arch):
        with entry.open_payload() as payload:
            modules[entry.offset] = _hook_module(payload, arch, address, level)
    if not modules:
        raise RequestRejectedError(f"it has no PTX or cubin for sm_{arch}")
    hooked_fatbin = fatbin.replace_payloads(
        image, {offset: bytes(module.image) for offset, module in modules.items()}
    )
    return max(modules.values(), key=lambda module: module.kernel_count)._replace(
        image=hooked_fatbin
    )


def _hook_module(image: Buffer, arch: int, address: int, level: Level) -> HookedImage:
    if image[:4] == elf.MAGIC:
        proprietary_libraries.check_kernels(Cubin(image).get_function_symbols())
        patched = hooks.patch(image, arch, address, level)
        result = HookedImage(
            patched.image, sum(bool(kernel.sites) for kernel in patched.kernels), False
        )
        reasons = [site.declined for kernel in patched.kernels for site in kernel.declined]
    else:
        text = bytes(image).partition(b"\0")[0]
        proprietary_libraries.check_kernels(function.name for function in parse(text).functions)
        rewritten = instrument(text, address, level)
        kernel_count = sum(bool(kernel.sites) for kernel in rewritten.kernels)
        result = HookedImage(rewritten.ptx.encode() + b"\0", kernel_count, True)
        reasons = [site.declined for kernel in rewritten.kernels for site in kernel.declined]
    if not result.kernel_count:
        raise RequestRejectedError(reasons[0] if reasons else "it has no kernels")
    return result
