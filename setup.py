"""Builds the shim. All metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from interpose.build import build


class BuildShim(build_ext):
    """The shim is a plain shared library, not a Python extension."""

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        build(target, [])


class AnyPythonWheel(bdist_wheel):
    """So one wheel serves every version of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("interpose.libconcordia", [])],
    cmdclass={"build_ext": BuildShim, "bdist_wheel": AnyPythonWheel},
)
