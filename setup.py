"""Adds what pyproject.toml cannot: a `.pth` at the top of site-packages, and the drafters."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PTH = "specdec_fairseq_compat.pth"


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


setup(cmdclass={"build_py": BuildWithFiles})
