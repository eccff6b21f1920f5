#!/usr/bin/env bash
# Create .venv with the pinned versions, or bring it up to date. PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

# Written last, so that an interrupted install is tried again.
stamp=.venv/installed-from
wanted=$({ pwd; cat scripts/setup.sh constraints.txt pyproject.toml setup.py specdec/kernels/{header.py,csrc/*} specdec/drafters/{.,*}/*.h; } | cksum)
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit 0

if ! command -v "${CXX:-c++}" >/dev/null; then
    echo "fairseq is built from source, which needs a C++ compiler: install g++" >&2
    exit 2
fi
if [[ ! -x .venv/bin/pip ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "specdec needs Python 3.11 or newer: name one with PYTHON=..." >&2
        exit 2
    fi
    "$python" -m venv .venv
fi

echo "Installing specdec into .venv ..." >&2
pip=(.venv/bin/python -m pip --quiet)
install=("${pip[@]}" install --constraint constraints.txt)
# Newer pips reject the metadata of omegaconf 2.0, which fairseq needs.
"${install[@]}" 'pip<24.1'
# fairseq takes minutes to build, so that goes on meanwhile.
"${pip[@]}" wheel --no-deps --wheel-dir .venv/wheels "$(grep '^fairseq==' constraints.txt)" &
# torch goes first, so that no other package chooses its build.
"${install[@]}" "$(grep '^torch==' constraints.txt)"
# A CUDA build of torch brings its own Triton. With a CPU build, the tests interpret the kernels.
if [[ $(uname) == Linux ]] && ! .venv/bin/python -c 'import triton' 2>/dev/null; then
    "${install[@]}" triton==3.6.0
fi
# This is for the dependencies. The C code is compiled once, by the last install.
CC=false "${install[@]}" --editable '.[ctranslate2,dev,server]'
wait $!
"${install[@]}" --find-links .venv/wheels --editable '.[fairseq]'
echo "$wanted" >"$stamp"
