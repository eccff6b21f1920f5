"""The C code as other machines build it: by another compiler, or for Arm under qemu."""

import platform
import runpy
import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from specdec.kernels.bindings import C, build_path, ffi, open_build

ROOT = Path(__file__).parents[1]
PAGE = 4096
ARM_COMPILER = "aarch64-linux-gnu-gcc"
# The build that every CPU with C kernels runs.
BASELINE = "avx2" if platform.machine() == "x86_64" else "neon"


def need(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"needs {missing[0]}")


def signatures():
    """The C type of each entry point, by name."""
    build = open_build(build_path(BASELINE))
    declared = {name: getattr(build, name) for name in dir(build)}
    return {name: ffi.typeof(each) for name, each in declared.items() if callable(each)}


def compiled(folder, name, compiler, *more_flags):
    """One of setup.py's builds, with its flags."""
    setup = runpy.run_path(ROOT / "setup.py")
    flags = f"{setup['FLAGS']} {(setup['X86'] | setup['ARM'])[name]} -Ispecdec -shared -fPIC"
    command = [compiler, *flags.split(), *more_flags, setup["SOURCE"], "-lm"]
    subprocess.run([*command, "-o", folder / "library.so"], check=True, cwd=ROOT)
    return folder / "library.so"


class ArmLibrary:
    """Stands in for the library, and runs each call in an emulated process.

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
        for name, signature in signatures().items():
            setattr(self, name, partial(self._call, name, signature))

    def _call(self, name, signature, *arguments):
        real, whole = bytes(8), b""
        for kind, value in zip(signature.args, arguments, strict=True):
            data = ffi.buffer(ffi.new(ffi.getctype(kind, "*"), value))[:]
            if kind.cname == "double":
                real = data
                continue
            # A buffer takes two of the eight registers. If only one is left, it goes on the stack.
            whole += bytes(8) + data if (len(whole), len(data)) == (56, 16) else data
        self._send(struct.pack("32s8s128s", name.encode(), real, whole))
        lent = {}
        while address := self._number():
            page = np.frombuffer(ffi.buffer(ffi.cast("char *", address), PAGE), np.uint8)
            lent[address] = page, page.copy()
            self._send(lent[address][1].tobytes())
        registers = self.process.stdout.read(16)
        for page, before in lent.values():
            after = np.frombuffer(self.process.stdout.read(PAGE), np.uint8)
            np.copyto(page, after, where=before != after)
        result = ffi.new(ffi.getctype(signature.result, "*"))
        ffi.memmove(result, registers, ffi.sizeof(signature.result))
        # The text of a refusal would lie in the other process.
        assert signature.result.kind != "struct" or result.status != C.REFUSED
        return result[0]

    def _send(self, data):
        self.process.stdin.write(data)
        self.process.stdin.flush()

    def _number(self):
        return struct.unpack("q", self.process.stdout.read(8))[0]
