"""Adds what pyproject.toml cannot: a `.pth` in site-packages, the drafters, the C code
and its bindings."""

import platform
import subprocess
import sys
from copy import copy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

PTH = "specdec_fairseq_compat.pth"
SOURCE = "specdec/kernels/csrc/library.c"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = (
    f"{AVX2} -DWITH_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"
)
AVX512_VNNI = f"{AVX512} -DWITH_VNNI -mavx512vnni"
X86 = {
    "avx2": AVX2,
    "avx_vnni": f"{AVX2} -DWITH_VNNI -mavxvnni",
    "avx512": AVX512,
    "avx512_vnni": AVX512_VNNI,
    "amx": f"{AVX512_VNNI} -DWITH_AMX -mamx-tile -mamx-int8",
}
ARM = {"neon": "-march=armv8.2-a+dotprod"}
# Nothing here lets the compiler reorder a sum.
FLAGS = """-O3 -g0 -fvisibility=hidden -fno-strict-aliasing -ffp-contract=fast -fno-math-errno
    -fno-trapping-math -fopenmp-simd -pthread"""


class BuildWithFiles(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel leaves out what is built, so there the file goes straight in.
        installed = self.get_finalized_command("install").install_lib
        self.copy_file(PTH, str(Path(installed if self.editable_mode else self.build_lib, PTH)))
        if not self.editable_mode:  # a checkout has them in place
            for config in Path("checkpoints").glob("*/config.json"):
                self.copy_tree(
                    str(config.parent), str(Path(self.build_lib, "specdec", config.parent))
                )


class BuildKernels(build_ext):
    """Uses OpenMP if the compiler has it. On macOS, a second copy of it would abort PyTorch."""

    def build_extensions(self) -> None:
        openmp = ["-fopenmp"] if sys.platform != "darwin" and self._has_openmp() else []
        for extension in self.extensions:
            extension.extra_compile_args += openmp
            extension.extra_link_args += openmp
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        # The builds run at once, and all have one source, so each needs a folder for its object.
        own = copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)

    def _has_openmp(self) -> bool:
        command = [*self.compiler.compiler_so, "-fopenmp", "-E", "-include", "omp.h", "-"]
        try:
            return not subprocess.run(command, input=b"", capture_output=True).returncode
        except OSError:
            return False


def native_builds() -> list[Extension]:
    """One for each instruction set. Where they do not compile, PyTorch does their work."""
    builds = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {})
    # A universal2 Python compiles for both kinds of Mac, and each refuses the other's flags.
    # setuptools puts an extension's own -arch in place of Python's.
    arch = ["-arch", platform.machine()] if sys.platform == "darwin" else []
    return [
        Extension(
            f"specdec.kernels._{name}",
            [SOURCE],
            include_dirs=["specdec"],
            depends=sorted(map(str, Path("specdec").rglob("*.h"))),
            extra_compile_args=[*f"{FLAGS} {flags}".split(), *arch],
            extra_link_args=["-pthread", *arch],
            libraries=["m"],
            optional=True,
            # cffi loads them, so one wheel serves every version of Python.
            py_limited_api=True,
        )
        for name, flags in builds.items()
    ]


if __name__ == "__main__":
    setup(
        cmdclass={"build_py": BuildWithFiles, "build_ext": BuildKernels},
        ext_modules=native_builds(),
        # This writes plain Python, so it needs no compiler.
        cffi_modules=["specdec/kernels/header.py:parse_header"],
        options={"build_ext": {"parallel": len(X86)}, "bdist_wheel": {"py_limited_api": "cp311"}},
    )
