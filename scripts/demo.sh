#!/usr/bin/env bash
# Summarize a sample article by plain greedy decoding and by speculation.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python scripts/demo.py
