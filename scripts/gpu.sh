#!/usr/bin/env bash
# Test and time the GPU path, with no download. It uses the `python` on the PATH, where specdec
# must be installed with its dev extra. The reports go to the folder that is named, or gpu-results.
set -euo pipefail
mkdir -p "${1:-gpu-results}"
out=$(realpath "${1:-gpu-results}")
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "PyTorch finds no GPU")'

tests=(tests/test_gpu.py)
python -c 'import fairseq' 2>/dev/null && tests+=(tests/test_gpu_fairseq.py)
python -m pytest "${tests[@]}" | tee "$out/tests.txt"

pair=checkpoints/multi30k.en-de
for dtype in float32 float16 bfloat16; do
    python -m specdec bench $pair/verifier.pt -i data/captions.en --repeats 20 --device cuda \
        --dtype $dtype --drafter $pair/drafter.pt --json "$out/multi30k.$dtype.json" |
        tee "$out/multi30k.$dtype.txt"
done
python scripts/time_synthetic.py --device cuda | tee "$out/synthetic.txt"
