#!/usr/bin/env bash
# Run every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export PATH="$PWD/.venv/bin:$PATH"

ruff check
ruff format --check
oxlint --deny-warnings specdec/server/static
lint-imports
# It would leave a core idle for a minute.
mypy &
# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile anew.
python -m compileall -q specdec fairseq_plugins
# A process a core is faster than PyTorch's threads on models this small.
OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist worksteal "$@"
wait $!
