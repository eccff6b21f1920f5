#!/usr/bin/env bash
# Multi30k English to German, sized for two CPU cores.
source "$(dirname "$0")/steps.sh"
read_flags "$@"

source=en target=de
subword_flags=(--size 5000)
averaged=2
stored_dtype=float16

verifier_flags=(
    --arch transformer --share-all-embeddings --max-source-positions 256 --max-target-positions 256
    --encoder-layers 3 --encoder-embed-dim 128 --encoder-ffn-embed-dim 384
    --decoder-layers 4 --decoder-embed-dim 128 --decoder-ffn-embed-dim 384
    --encoder-attention-heads 4 --encoder-normalize-before
    --decoder-attention-heads 4 --decoder-normalize-before
    --dropout 0.1 --adam-betas '(0.9, 0.98)' --clip-norm 1 --max-tokens 2048
    --lr 5e-3 --lr-scheduler polynomial_decay --warmup-updates 500
    --total-num-update 3800 --max-update 3800
)
# With layers this small, one process per core is faster than one process with two threads.
drafter_cpu_processes=2
drafter_flags=(
    --arch spec_drafter_small --block-size 8 --max-source-positions 256 --max-target-positions 256
    --init-decoder --prefixes 2 --dropout 0.05 --adam-betas '(0.9, 0.98)' --weight-decay 0.01
    --clip-norm 1 --max-tokens 1024 --lr 3e-3 --lr-scheduler polynomial_decay --warmup-updates 100
    --total-num-update 4200 --max-update 4200
)
blockwise_flags=(
    --block-size 8 --lr 3e-3 --lr-scheduler polynomial_decay --warmup-updates 100
    --total-num-update 8000 --max-update 8000 --max-tokens 2048
)
evaluate_flags=(--metrics bleu --block-sizes 2 4 6 8 --betas 2 3 5 --taus 1 2 3 5)

run_recipe
