#!/usr/bin/env bash
# WMT14 English-German or WMT16 English-Romanian, either way, for GPUs.
source "$(dirname "$0")/steps.sh"
recipe_arguments='(en-de | de-en | en-ro | ro-en) '

case ${1:-} in
en-de | de-en) rate=5e-4 dropout=0.1 warmup=10000 length=300000 tokens=131072 verifier_dropout=0.1 ;;
en-ro | ro-en) rate=1e-3 dropout=0.2 warmup=4000 length=50000 tokens=65536 verifier_dropout=0.3 ;;
-h | --help) usage && exit ;;
*) fail "the first argument must be one of $recipe_arguments" ;;
esac
source=${1%-*} target=${1#*-}
read_flags "${@:2}"

subword_flags=(--size 32000)

# docs/recipes.md says which of these settings are the SpecDec authors'.
verifier_flags=(
    --arch transformer --share-all-embeddings --dropout "$verifier_dropout"
    --clip-norm 3.0 --weight-decay 1e-5 --warmup-init-lr 1e-7
    --adam-betas '(0.9, 0.98)' --lr 7e-4 --lr-scheduler inverse_sqrt --warmup-updates 4000
    --max-update 100000 --patience 10 $(accumulating 4096 32768)
)
verifier_metric=bleu
drafter_flags=(
    "${authors_drafter_flags[@]}" --lr "$rate" --dropout "$dropout" --warmup-updates "$warmup"
    --max-update "$length" $(accumulating 4096 "$tokens")
)
experiment_flags=(
    --metrics bleu compound-bleu --block-sizes 10 15 20 25 --betas 3 5 --taus 1 2 3 4 5
)

run_recipe
