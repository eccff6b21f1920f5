# The steps that the recipes share. A recipe sources this file, calls `read_flags`, sets its
# languages and settings, and calls `run_recipe`. docs/recipes.md describes the stages.
set -euo pipefail

recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$recipes/../.." && pwd)
[[ -x $root/.venv/bin/fairseq-train ]] && PATH=$root/.venv/bin:$PATH
stages=(prepare verifier distill drafter tune decode score)
torchrun=(torchrun --standalone --local-addr 127.0.0.1 --no-python --nproc-per-node)

# Defaults, which a recipe may override.
recipe_arguments=''
averaged=10
verifier_metric=loss
drafter_cpu_processes=1
half=--fp16
stored_dtype=float32
subword_flags=()
dictionary_flags=(--joined-dictionary)
distill_flags=()
generate_flags=()
evaluate_flags=()
blockwise_flags=(
    --block-size 25 --lr 1e-3 --lr-scheduler polynomial_decay --warmup-updates 500
    --total-num-update 100000 --max-update 100000 --max-tokens 8192
)

fail() {
    echo "error: $*" >&2
    exit 2
}

usage() {
    cat <<END
usage: $0 ${recipe_arguments}--work DIR (--corpus DIR | --data-bin DIR) [--verifier FILE]
           [--until STAGE] [--smoke]

  --work DIR       where everything is written; run the same command again to go on
  --corpus DIR     raw text: {train,valid,test}.LANGUAGE, gzipped or not
  --data-bin DIR   your own output of fairseq-preprocess, in place of --corpus
  --verifier FILE  your own checkpoint for that data, in place of training one
  --until STAGE    stop after one of: ${stages[*]}
  --smoke          tiny models and a few updates, to try the steps
END
}

read_flags() {
    work='' corpus='' data_bin='' verifier='' last_stage=score smoke=false
    while (($#)); do
        case $1 in
        -h | --help) usage && exit ;;
        --smoke) smoke=true && shift && continue ;;
        --work | --corpus | --data-bin | --verifier | --until) (($# > 1)) || fail "$1 needs a value" ;;
        *) fail "unknown argument $1 (see --help)" ;;
        esac
        case $1 in
        --until) last_stage=$2 ;;
        --work) work=$(realpath -m "$2") ;;
        --corpus) corpus=$(existing "$2") ;;
        --data-bin) data_bin=$(existing "$2") ;;
        --verifier) verifier=$(existing "$2") ;;
        esac
        shift 2
    done
    [[ $work ]] || fail "--work is needed (see --help)"
    [[ $corpus && $data_bin || ! $corpus$data_bin ]] && fail "give one of --corpus and --data-bin"
    [[ $verifier && ! $data_bin ]] && fail "--verifier needs the --data-bin that it was trained on"
    [[ " ${stages[*]} " == *" $last_stage "* ]] || fail "--until takes one of: ${stages[*]}"
    command -v fairseq-train >/dev/null || fail "fairseq is not installed: run $root/scripts/setup.sh"
    gpus=0
    if command -v nvidia-smi >/dev/null; then
        gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
    fi
    # Stop glibc from returning each step's memory to the system, which causes page faults.
    export MALLOC_MMAP_THRESHOLD_=$((1 << 30)) MALLOC_TRIM_THRESHOLD_=$((1 << 32))
}

existing() {
    [[ -e $1 ]] || fail "$1 does not exist"
    realpath "$1"
}

run_recipe() {
    remember "$(basename "$0") $source-$target smoke=$smoke $corpus $data_bin $verifier"
    data=${data_bin:-$work/data-bin}
    verifier_file=${verifier:-$work/verifier.pt}
    $smoke && shrink
    for stage in "${stages[@]}"; do
        if [[ ! -e $work/done/$stage ]]; then
            echo "== $stage" >&2
            SECONDS=0
            "stage_$stage"
            echo "$SECONDS seconds" >"$work/done/$stage"
        fi
        if [[ $stage == "$last_stage" ]]; then break; fi
    done
}

# Finished stages are skipped, so a folder must never serve two different runs.
remember() {
    mkdir -p "$work/done"
    [[ -e $work/settings ]] || echo "$1" >"$work/settings"
    [[ $(<"$work/settings") == "$1" ]] || fail "$work holds another run: $(<"$work/settings")"
}

# For --smoke, append flags that override the sizes, so that the recipe's other flags are tested.
shrink() {
    local brief=(--max-update 3 --warmup-updates 1 --update-freq 1 --max-tokens 2048 --patience -1)
    blockwise_flags+=("${brief[@]}")
    brief+=(--encoder-layers 1 --decoder-layers 1)
    verifier_flags+=("${brief[@]}" --{encoder,decoder}-{embed-dim=16,ffn-embed-dim=32})
    verifier_flags+=(--{encoder,decoder}-attention-heads=2)
    drafter_flags+=("${brief[@]}") # its width is the verifier's
    subword_flags+=(--size 300)
    distill_flags+=(--min-new-tokens 1 --max-new-tokens 9)
    generate_flags+=(--min-len 1 --max-len-a 0 --max-len-b 8)
    evaluate_flags+=(--block-sizes 2 --betas 2 --taus 1 --rounds 2)
}

# accumulating MAX_TOKENS TOKENS: prints flags for updates of TOKENS tokens, on any number of GPUs.
accumulating() {
    local at_once=$(($1 * (gpus ? gpus : 1)))
    echo --max-tokens "$1" --update-freq $((($2 + at_once - 1) / at_once))
}

stage_prepare() {
    [[ $data_bin ]] && return
    rm -rf "$data"
    python "$recipes/subwords.py" "$corpus" "$work/pieces" --languages "$source" "$target" \
        "${subword_flags[@]}"
    fairseq-preprocess -s "$source" -t "$target" --trainpref "$work/pieces/train" \
        --validpref "$work/pieces/valid" --testpref "$work/pieces/test" --destdir "$data" \
        "${dictionary_flags[@]}"
    cp "$work"/pieces/model/* "$data"
}

stage_verifier() {
    [[ $verifier ]] && return
    local choice=() joining
    # A run that began by the loss goes on by it, so that one metric picks all that is averaged.
    if [[ $verifier_metric == bleu && ! $(compgen -G "$work/verifier/*.best_loss_*") ]]; then
        joining=$(joining_subwords)
        choice=(--eval-bleu --eval-bleu-args '{"beam": 5, "max_len_a": 1.2, "max_len_b": 10}')
        choice+=(--best-checkpoint-metric bleu --maximize-best-checkpoint-metric)
        choice+=(${joining:+--eval-bleu-remove-bpe "${joining#*=}"})
    fi
    train verifier "$data" --criterion label_smoothed_cross_entropy --label-smoothing 0.1 \
        "${choice[@]}" "${verifier_flags[@]}"
}

stage_distill() {
    local launch=()
    ((gpus > 1)) && launch=("${torchrun[@]}" "$gpus")
    "${launch[@]}" specdec distill "$verifier_file" --data-bin "$data" -o "$work/distilled" \
        --source-lang "$source" --target-lang "$target" "${distill_flags[@]}"
}

stage_drafter() {
    local processes=$drafter_cpu_processes
    train drafter "$work/distilled" --user-dir "$root/fairseq_plugins" --task specdec \
        --criterion glancing --init-encoder-from "$verifier_file" "${drafter_flags[@]}"
    # The heads' weights stay float32.
    processes=1 half=--amp train blockwise "$work/distilled" --user-dir "$root/fairseq_plugins" \
        --task specdec --arch blockwise --criterion blockwise --verifier "$verifier_file" \
        "${blockwise_flags[@]}"
}

stage_tune() { evaluate tune; }

stage_decode() { evaluate decode; }

stage_score() { evaluate score | tee "$work/results.md"; }

# train NAME DATA FLAGS...: trains, then averages the best checkpoints into NAME.pt.
train() {
    local name=$1 launch=() hardware=(--num-workers 0)
    shift
    if ((gpus)); then
        hardware=("$half") # fairseq-train starts a process for each GPU by itself
    elif ((${processes:-1} > 1)); then
        launch=("${torchrun[@]}" "$processes")
        hardware+=(--cpu --distributed-world-size "$processes" --distributed-backend gloo)
        hardware+=(--ddp-backend legacy_ddp)
    fi
    if [[ -d $work/$name ]]; then python -m specdec.training.checkpoints "$work/$name"; fi
    "${launch[@]}" fairseq-train "$@" -s "$source" -t "$target" --optimizer adam "${hardware[@]}" \
        --save-dir "$work/$name" --keep-best-checkpoints "$averaged" --no-epoch-checkpoints \
        --skip-invalid-size-inputs-valid-test --log-format simple 2>&1 | tee -a "$work/$name.log"
    specdec average "$work/$name"/checkpoint.best_*.pt -o "$work/$name.pt" --dtype "$stored_dtype"
}

evaluate() {
    local references=()
    [[ $corpus ]] && references=(--corpus "$corpus" --target "$target")
    python "$recipes/evaluate.py" "$1" --work "$work" --plugins "$root/fairseq_plugins" \
        "${references[@]}" "${evaluate_flags[@]}" -- "$data" --path "$verifier_file" \
        -s "$source" -t "$target" $(joining_subwords) "${generate_flags[@]}"
}

# Prints the flag that joins the data's subwords. Their kind is detected from the dictionary.
joining_subwords() {
    if grep -q '^▁' "$data/dict.$target.txt"; then
        echo --remove-bpe=sentencepiece
    elif grep -q '@@ ' "$data/dict.$target.txt"; then
        echo --remove-bpe=subword_nmt
    fi
}

# The SpecDec authors' optimizer and schedule for the drafter.
authors_drafter_flags=(
    --arch spec_drafter_6_6 --block-size 25 --label-smoothing 0.1
    --glancing-ratio 0.5 --glancing-drop 0.2
    --adam-betas '(0.9, 0.999)' --adam-eps 1e-6 --weight-decay 0.01 --clip-norm 5
    --lr-scheduler inverse_sqrt --warmup-init-lr 1e-7
)
