#!/usr/bin/env bash
# The paper's comparisons of drafters, for the Multi30k verifier that ships. Every drafter gets the
# same updates, of the same batches, and starts from the verifier's encoder.
source "$(dirname "$0")/steps.sh"
read_flags "$@"
((${#architectures[@]})) || architectures=(
    spec_drafter_12_2 spec_drafter_6_6
    'spec_drafter_12_2 --encoder-layers 3' # the paper's design at half the size
    spec_drafter_small spec_drafter_causal # that size with our masks
)
: "${verifier:=$root/checkpoints/multi30k.en-de/verifier.pt}"

source=en target=de
averaged=1 optimizer=muon half=--amp
budget=(
    --block-size 8 --max-tokens 1024 --max-tokens-valid 4096 --clip-norm 1 --lr 4e-3
    --lr-scheduler timed --warmup-updates 20 --max-update 1000
)
drafter_flags=("${budget[@]}" --dropout 0 --max-{source,target}-positions=256)
glancing_flags=(--prefixes 2)
blockwise_flags=("${budget[@]}")
experiment_flags=(--block-sizes 8 --betas 3 --taus 1 --batch-sizes 1)

run_recipe
