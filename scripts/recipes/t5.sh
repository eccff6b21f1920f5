#!/usr/bin/env bash
# The paper's main table on its own test set, newstest2014 English to German, on a CPU. The verifier
# is t5-base, and the drafter starts from t5-small, which has the size of the paper's drafter.
source "$(dirname "$0")/steps.sh"
sizes=(full short)
read_flags "$@"
[[ $corpus ]] || fail "this recipe needs --corpus, with the folders news/ and wmt/"
: "${verifier:=google-t5/t5-base}" "${start:=google-t5/t5-small}"

# One line in so many is used, of the training text and of the test set. `length` is in updates.
case $size in
full) train_step=1 test_step=1 length=3000 ;;
short) train_step=5 test_step=20 length=500 ;;
esac

source=en target=de corpora=$corpus corpus=$work/corpus
stage_prepare() {
    mkdir -p "$corpus"
    gzip -dc "$corpora"/news/wmt-{parallel,mono}.en.gz | awk "NR % $train_step == 0" >"$corpus/train.en"
    for language in en de; do
        awk 'NR % 15 == 0' "$corpora/wmt/newstest2013.$language" >"$corpus/valid.$language"
        awk "NR % $test_step == 0" "$corpora/wmt/newstest2014.$language" >"$corpus/test.$language"
    done
}

generate_flags=(--prefix 'translate English to German: ')
distill_flags=("${generate_flags[@]}" --keep-states --max-new-tokens 160 --dtype int8 --batch-size 96)
averaged=1
# The drafter and the Blockwise heads get the same updates, of the same batches.
budget=(
    --block-size 6 --max-tokens 768 --required-batch-size-multiple 1 --max-tokens-valid 2048
    --lr-scheduler timed --warmup-updates 20 --max-update "$length" --clip-norm 1
    --adam-betas '(0.9, 0.98)' --save-interval-updates 500 --keep-interval-updates 1
)
glancing_flags=(--prefixes 2)
drafter_flags=("${budget[@]}" --init-decoder --freeze-encoder --dropout 0 --lr 3e-3)
blockwise_flags=("${budget[@]}" --lr 1e-3)
# The paper's β and τ.
experiment_flags=(--betas 3 --taus 1)
case $size in
full) experiment_flags+=(--block-sizes 3 4 6) ;;
short) experiment_flags+=(--block-sizes 4) ;;
esac

run_recipe
