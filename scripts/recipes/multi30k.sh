#!/usr/bin/env bash
# Multi30k English to German: a small pair for two CPU cores, or the paper's Transformer-base.
source "$(dirname "$0")/steps.sh"
sizes=(small base)
read_flags "$@"

source=en target=de
shipped=$root/checkpoints/multi30k.en-de
positions=(--max-source-positions 256 --max-target-positions 256)
transformer=(
    --arch transformer --share-all-embeddings "${positions[@]}"
    --encoder-normalize-before --decoder-normalize-before --clip-norm 1
)
# Muon needs float32 matrices.
half=--amp drafter_optimizer=muon
spec_drafter=(--block-size 8 "${positions[@]}" --dropout 0 --weight-decay 0.05 --clip-norm 1)
glancing_flags=(--prefixes 2)
distill_flags=(--batch-size 256)

small() {
    subword_flags=(--size 5000)
    averaged=2 stored_dtype=float16
    verifier_flags=(
        "${transformer[@]}" --dropout 0.1 --adam-betas '(0.9, 0.98)' --max-tokens 2048
        --encoder-layers 3 --decoder-layers 4
        --{encoder,decoder}-{embed-dim=128,ffn-embed-dim=384,attention-heads=4}
        --lr 5e-3 --lr-scheduler polynomial_decay --warmup-updates 500
        --total-num-update 3800 --max-update 3800
    )
    splices=5 default_drafter='spec_drafter_causal --decoder-layers 4'
    # The drafter and the Blockwise heads get the same updates, of the same batches.
    local budget=(
        --max-tokens 1024 --max-tokens-valid 4096 --lr 4e-3 --lr-scheduler timed --warmup-updates 20
        --max-update 9000 --save-interval-updates 500 --keep-interval-updates 1
    )
    drafter_flags=("${spec_drafter[@]}" --init-decoder "${budget[@]}")
    blockwise_flags=(--block-size 8 --clip-norm 1 "${budget[@]}")
    experiment_flags=(--block-sizes 2 4 6 8 --betas 2 3 5 --taus 1 2 3 5)
}

base() {
    : "${minutes:=$((gpus ? 6 : 90))}"
    subword_flags=(--model "$shipped/sentencepiece.bpe.model")
    dictionary_flags+=(--srcdict "$shipped/dict.en.txt")
    # The learning rate ends at 0, so there is nothing to average.
    averaged=1 optimizer=muon
    # A CPU sees each sentence too few times to overfit. A GPU's epoch is shorter than a save.
    local dropout=0 batch=(--max-tokens 1024 --update-freq 4) small_batch=(--max-tokens 1024)
    if ((gpus)); then
        dropout=0.3 batch=(--max-tokens 8192 --save-interval 10 --validate-interval 10)
        small_batch=("${batch[@]}") spec_drafter+=(--dropout 0.05)
    fi
    verifier_flags=("${transformer[@]}" --dropout "$dropout" "${batch[@]}" --lr 4e-3)
    drafter_flags=("${spec_drafter[@]}" "${small_batch[@]}" --lr 2e-3)
    blockwise_flags=(--block-size 8 "${small_batch[@]}" --lr 2e-3)
    experiment_flags=(--block-sizes 3 5 8 --betas 3 5 --taus 1 2 3)
    if ((gpus || ${#architectures[@]})) || [[ $data_bin$verifier$start ]]; then
        default_drafter=spec_drafter_causal
        drafter_flags+=(--init-decoder)
    else
        # On a CPU, a drafter as wide as the verifier costs most of what it saves. A narrow one
        # cannot start from the verifier's weights, so it starts from a drafter that ships.
        drafter_start=$shipped/bidirectional.pt default_drafter=spec_drafter_small
        drafter_flags+=(--lr 4e-3)
    fi
}

[[ $minutes && $size != base ]] && fail "--minutes needs --size base"
"$size"
run_recipe
