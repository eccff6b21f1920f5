#!/usr/bin/env bash
# CNN/DailyMail summaries with a BART verifier, for GPUs.
source "$(dirname "$0")/steps.sh"
recipe_arguments='BART '

case ${1:-} in
-h | --help) usage && exit ;;
'' | -*) fail "the first argument must be a Hugging Face BART, or a folder with fairseq's bart.base" ;;
esac
bart=$(model "$1")
read_flags "${@:2}"

source=source target=target
# docs/recipes.md says which of these settings are the SpecDec authors'.
drafter_flags=(
    "${authors_drafter_flags[@]}" --lr 3e-4 --dropout 0.1 --warmup-updates 4000
    --max-update 100000 $(accumulating 4096 131072)
)
experiment_flags=(--metrics rouge --block-sizes 10 15 20 25 --betas 3 5 --taus 1 2 3 4 5)

# A Hugging Face BART is the verifier as it is, with its own logit rules.
if [[ ! -e $bart || -f $bart/config.json ]]; then
    [[ $verifier ]] && fail "$bart is the verifier, so leave out --verifier"
    verifier=$bart
    run_recipe
    exit
fi

needed=(encoder.json vocab.bpe)
[[ $corpus ]] && needed+=(dict.txt)
# A smoke run's tiny model has no use for the pretrained weights.
pretrained=()
if [[ ! $verifier ]] && ! $smoke; then
    needed+=(model.pt)
    pretrained=(--finetune-from-model "$bart/model.pt")
fi
for file in "${needed[@]}"; do
    [[ -f $bart/$file ]] || fail "$bart lacks $file"
done

subword_flags=(--model "$bart/vocab.bpe")
dictionary_flags=(--srcdict "$bart/dict.txt" --tgtdict "$bart/dict.txt")

verifier_flags=(
    --arch bart_base "${pretrained[@]}" --truncate-source --dropout 0.1 --attention-dropout 0.1
    --adam-betas '(0.9, 0.999)' --weight-decay 0.01 --clip-norm 0.1
    --lr 3e-5 --lr-scheduler polynomial_decay --warmup-updates 500
    --total-num-update 20000 --max-update 20000 $(accumulating 4096 65536)
)
fine_tune_flags=(--lr 3e-5 --truncate-source --dropout 0.1 $(accumulating 4096 65536))
generate_flags=(
    --truncate-source --max-len-b 200 --lenpen 0
    --bpe gpt2 --gpt2-encoder-json "$bart/encoder.json" --gpt2-vocab-bpe "$bart/vocab.bpe"
)

run_recipe
