"""Compiles, hooks and disassembles kernels/sass_hooks.cu."""

import functools

from sass_patch import instructions as isa
from sass_patch.cubin import Cubin
from sass_patch.hooks import patch
from sass_patch.kernels import read_kernels
from tests.support.toolkit import assemble_with_cuda12, compile_file
from tools.survey.sass import ADDRESS, disassemble

get_listing = functools.cache(disassemble)


def get_cubin(arch=90, abi=8):
    text, binary = compile_file("sass_hooks.cu", arch)
    return binary if abi == 8 else assemble_with_cuda12(text, arch)


def hook_image(image, arch=90, level="all"):
    return patch(image, arch, ADDRESS, level, untried=True)


def get_reports(patched):
    return {report.name: report for report in patched.kernels}


def find_kernel(image, name):
    return next(kernel for kernel in read_kernels(Cubin(image)) if kernel.name == name)


def get_code(image, name):
    return isa.Code(Cubin(image).arch, find_kernel(image, name).text)
