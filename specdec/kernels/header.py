"""Parse csrc/boundary.h. setup.py saves the result as `_boundary.py`, which loads faster."""

import re
from pathlib import Path

from cffi import FFI


def parse_header() -> FFI:
    header = (Path(__file__).parent / "csrc" / "boundary.h").read_text("utf-8")
    ffi = FFI()
    ffi.cdef(re.sub(r"^#.*", "", header, flags=re.MULTILINE))  # cffi has no preprocessor
    ffi.set_source("specdec.kernels._boundary", None)
    return ffi
