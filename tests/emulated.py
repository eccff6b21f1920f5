"""The C code as other machines build it: by another compiler, or for Arm under qemu."""

import ctypes
import runpy
import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from specdec.kernels.bindings import signatures

ROOT = Path(__file__).parents[1]
PAGE = 4096
ARM_COMPILER = "aarch64-linux-gnu-gcc"


def need(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"needs {missing[0]}")


def compiled(folder, name, compiler, *more_flags):
    """One of setup.py's builds, with its flags."""
    setup = runpy.run_path(ROOT / "setup.py")
    flags = f"{setup['FLAGS']} {(setup['X86'] | setup['ARM'])[name]} -Ispecdec -shared -fPIC"
    command = [compiler, *flags.split(), *more_flags, setup["SOURCE"], "-lm"]
    subprocess.run([*command, "-o", folder / "library.so"], check=True, cwd=ROOT)
    return folder / "library.so"


class ArmLibrary:
    """Stands in for the ctypes library, and runs each call in an emulated process.

    Arguments point into this process. When the other one touches such an address, it sends the
    address and is lent that page. At the end it sends 0, the result and the pages, and we copy back
    the bytes that it changed. Address randomisation keeps the two processes' own memory apart.
    """

    def __init__(self, library):
        program = library.with_name("emulated")
        subprocess.run([ARM_COMPILER, "-w", ROOT / "tests/emulated.c", "-o", program], check=True)
        self.process = subprocess.Popen(
            [
                "qemu-aarch64",
                "-cpu",
                "neoverse-n1",
                "-L",
                "/usr/aarch64-linux-gnu",
                program,
                library,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Two threads could fault on one page.
            env={"OMP_THREAD_LIMIT": "1", "PATH": str(Path(shutil.which("qemu-aarch64")).parent)},
        )
        for name, types in signatures().items():
            setattr(self, name, partial(self._call, name, types))

    def _call(self, name, types, *arguments):
        given = list(zip(types, arguments, strict=True))
        [real] = [value for kind, value in given if kind is ctypes.c_double] or [0]
        whole = [_as_number(value) for kind, value in given if kind is not ctypes.c_double]
        self._send(struct.pack("32sd10q", name.encode(), real, *whole, *[0] * (10 - len(whole))))
        lent = {}
        while address := self._number():
            lent[address] = ctypes.string_at(address, PAGE)
            self._send(lent[address])
        result = self._number()
        for address, before in lent.items():
            if (after := self.process.stdout.read(PAGE)) != before:
                before, after = np.frombuffer(before, np.uint8), np.frombuffer(after, np.uint8)
                own = np.frombuffer((ctypes.c_char * PAGE).from_address(address), np.uint8)
                np.copyto(own, after, where=before != after)
        return result

    def _send(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def _number(self):
        return struct.unpack("q", self.process.stdout.read(8))[0]


def _as_number(value):
    if isinstance(value, ctypes.Structure):
        return ctypes.addressof(value)
    return value if isinstance(value, int) else ctypes.cast(value, ctypes.c_void_p).value or 0
