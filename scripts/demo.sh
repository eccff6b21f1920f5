#!/usr/bin/env bash
# Translate and summarize samples by plain greedy decoding and by speculation.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python scripts/demo.py
