"""Builds the cpu kernels. Without a C compiler the install goes on, and uses the slow path."""

import runpy
import shutil

from setuptools import Extension, setup
from setuptools.command.build import build

PACKAGE = "stages/kernels/cpu"
sources = runpy.run_path(f"{PACKAGE}/sources.py")


def files(pattern: str) -> list[str]:
    return sorted(f"{PACKAGE}/csrc/{path.name}" for path in sources["FOLDER"].glob(pattern))


class FreshBuild(build):
    """An earlier build's leftovers would get into the wheel, and change the hash of its code."""

    def run(self) -> None:
        shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()


library = Extension(
    "stages.kernels.cpu._native",  # loaded with ctypes, so it needs no Python headers
    sources=files("*.c"),
    depends=files("*.[ch]"),
    define_macros=[("SOURCE_HASH", f'"{sources["source_hash"]()}"')],
    extra_compile_args=sources["FLAGS"],
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,
)
setup(ext_modules=[library], cmdclass={"build": FreshBuild})
