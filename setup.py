"""Adds what pyproject.toml cannot: a `.pth` in site-packages, the drafters and the C code."""

import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

PTH = "specdec_fairseq_compat.pth"
CSRC = "specdec/kernels/csrc"
AVX2 = "avx2 fma f16c"
AVX512 = f"{AVX2} avx512f avx512bw avx512dq avx512vl prefer-vector-width=512"
VNNI = f"{AVX512} avx512vnni"
AMX = f"{VNNI} amx-tile amx-int8"
INSTRUCTION_SETS = {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "amx": AMX}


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


def native_builds() -> list[Extension]:
    """One for each instruction set. Where they do not compile, PyTorch does their work."""
    if platform.machine() != "x86_64":
        return []
    # Nothing here lets the compiler reorder a sum.
    flags = ["-O3", "-fopenmp", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=fast"]
    flags += ["-fno-math-errno", "-fno-trapping-math", "-g0"]
    return [
        Extension(
            f"specdec.kernels._{name}",
            [f"{CSRC}/{name}.c"],
            include_dirs=["specdec"],
            depends=sorted(map(str, Path("specdec").rglob("*.h"))),
            extra_compile_args=[*flags, *(f"-m{feature}" for feature in features.split())],
            extra_link_args=["-fopenmp"],
            libraries=["m"],
            optional=True,
        )
        for name, features in INSTRUCTION_SETS.items()
    ]


setup(
    cmdclass={"build_py": BuildWithFiles},
    ext_modules=native_builds(),
    options={"build_ext": {"parallel": len(INSTRUCTION_SETS)}},
)
