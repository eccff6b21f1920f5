# The steps that the recipes share. A recipe sources this file, calls `read_flags`, sets its
# languages and settings, and calls `run_recipe`. docs/recipes.md describes the stages.
set -euo pipefail

recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$recipes/../.." && pwd)
# An active environment that has fairseq comes before the checkout's.
for environment in "$root/.venv" ${VIRTUAL_ENV:+"$VIRTUAL_ENV"}; do
    if [[ -x $environment/bin/fairseq-train ]]; then PATH=$environment/bin:$PATH; fi
done
stages=(prepare verifier distill drafter tune decode score)
known_architectures=(spec_drafter_{6_6,12_2,small} block block_{base,6e6d512})
torchrun=(torchrun --standalone --local-addr 127.0.0.1 --no-python --nproc-per-node)

# Defaults, which a recipe may override.
recipe_arguments=''
sizes=()
optimizer=adam
drafter_start=''
averaged=10
verifier_metric=loss
drafter_cpu_processes=1
half=--fp16
stored_dtype=float32
subword_flags=()
dictionary_flags=(--joined-dictionary)
distill_flags=()
generate_flags=()
experiment_flags=()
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
           [--teacher FILE] [--arch NAME]... [--until STAGE] [--smoke]

  --work DIR       where everything is written; run the same command again to go on
  --corpus DIR     raw text: {train,valid,test}.LANGUAGE, gzipped or not
  --data-bin DIR   your own output of fairseq-preprocess, in place of --corpus
  --verifier FILE  your own checkpoint for that data, in place of training one
  --teacher FILE   another model for that data, whose outputs the drafters learn from
  --arch NAME      the drafter's architecture; repeat it to train several and compare them
  --until STAGE    stop after one of: ${stages[*]}
  --smoke          tiny models and a few updates, to try the steps
END
    if ((${#sizes[@]})); then
        echo "  --size SIZE      the verifier's: ${sizes[*]} (default: ${sizes[0]})"
        echo "  --minutes N      with --size base, the time to train all the models in"
    fi
}

read_flags() {
    work='' corpus='' data_bin='' verifier='' last_stage=score smoke=false
    teacher='' architectures=() size='' minutes=''
    while (($#)); do
        case $1 in
        -h | --help) usage && exit ;;
        --smoke) smoke=true && shift && continue ;;
        --work | --corpus | --data-bin | --verifier | --teacher | --arch | --until) ;;
        --size | --minutes) ((${#sizes[@]})) || fail "this recipe has one size, and takes no $1" ;;
        *) fail "unknown argument $1 (see --help)" ;;
        esac
        [[ ${2:-} ]] || fail "$1 needs a value"
        case $1 in
        --until) last_stage=$2 ;;
        --work) work=$(realpath -m "$2") ;;
        --corpus) corpus=$(existing "$2") ;;
        --data-bin) data_bin=$(existing "$2") ;;
        --verifier) verifier=$(existing "$2") ;;
        --teacher) teacher=$(existing "$2") ;;
        --arch) architectures+=("$2") ;;
        --size) size=$2 ;;
        --minutes) minutes=$2 ;;
        esac
        shift 2
    done
    [[ $work ]] || fail "--work is needed (see --help)"
    [[ $corpus && $data_bin || ! $corpus$data_bin ]] && fail "give one of --corpus and --data-bin"
    [[ $verifier && ! $data_bin ]] && fail "--verifier needs the --data-bin that it was trained on"
    [[ $teacher && ! $data_bin ]] && fail "--teacher needs the --data-bin that it was trained on"
    [[ ! $minutes || $minutes =~ ^[1-9][0-9]{0,5}$ ]] || fail "--minutes takes a whole number from 1"
    one_of --until "$last_stage" "${stages[@]}"
    if ((${#sizes[@]})); then one_of --size "${size:=${sizes[0]}}" "${sizes[@]}"; fi
    command -v fairseq-train >/dev/null || fail "fairseq is not installed: run $root/scripts/setup.sh"
    # A wrong name must not wait until the verifier is trained.
    for name in "${architectures[@]}"; do one_of --arch "$name" "${known_architectures[@]}"; done
    gpus=0
    if command -v nvidia-smi >/dev/null || [[ -e /dev/nvidiactl ]]; then
        gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
    fi
    # Stop glibc from returning each step's memory to the system, which causes page faults.
    export MALLOC_MMAP_THRESHOLD_=$((1 << 30)) MALLOC_TRIM_THRESHOLD_=$((1 << 32))
}

# one_of FLAG VALUE CHOICES...
one_of() {
    local choice
    for choice in "${@:3}"; do [[ $choice == "$2" ]] && return; done
    fail "$1 takes one of: ${*:3}"
}

existing() {
    [[ -e $1 ]] || fail "$1 does not exist"
    realpath "$1"
}

run_recipe() {
    local run="$(basename "$0") $source-$target smoke=$smoke $corpus $data_bin $verifier"
    run+="${teacher:+ teacher=$teacher}${architectures:+ arch=${architectures[*]}}"
    remember "$run${minutes:+ size=$size minutes=$minutes}"
    data=${data_bin:-$work/data-bin}
    verifier_file=${verifier:-$work/verifier.pt}
    # The first drafter is the one that the main table is about.
    drafters=(drafter)
    for name in "${architectures[@]:1}"; do drafters+=("drafter-$name"); done
    [[ $minutes ]] && share_minutes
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

# The verifier gets six shares of the time, each drafter three, and the Blockwise heads one.
share_minutes() {
    local shares=$((3 * ${#drafters[@]} + 1))
    [[ $verifier ]] || ((shares += 6))
    timed() {
        local hours=$((1000000 * $1 * minutes / shares / 60))e-6
        echo --lr-scheduler timed --warmup-updates 20 --stop-time-hours "$hours"
    }
    verifier_flags+=(--user-dir "$root/fairseq_plugins" $(timed 6))
    drafter_flags+=($(timed 3))
    blockwise_flags+=($(timed 1))
}

# For --smoke, append flags that override the sizes, so that the recipe's other flags are tested.
shrink() {
    local brief=(--max-update 3 --warmup-updates 1 --update-freq 1 --max-tokens 2048 --patience -1)
    blockwise_flags+=("${brief[@]}")
    local shallow=(--encoder-layers 1 --decoder-layers 1)
    verifier_flags+=("${brief[@]}" "${shallow[@]}" --{encoder,decoder}-{embed-dim=16,ffn-embed-dim=32})
    verifier_flags+=(--{encoder,decoder}-attention-heads=2)
    # Its width is that of the model that it starts from.
    drafter_flags+=("${brief[@]}")
    [[ $drafter_start ]] || drafter_flags+=("${shallow[@]}")
    subword_flags+=(--size 300)
    distill_flags+=(--min-new-tokens 1 --max-new-tokens 9)
    generate_flags+=(--min-len 1 --max-len-a 0 --max-len-b 8)
    experiment_flags+=(--block-sizes 2 --betas 2 --taus 1 --batch-sizes 1 --rounds 1 --sweep-lines 1)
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
    "${launch[@]}" specdec distill "${teacher:-$verifier_file}" --data-bin "$data" \
        -o "$work/distilled" --source-lang "$source" --target-lang "$target" "${distill_flags[@]}"
}

stage_drafter() {
    local plugin=(--user-dir "$root/fairseq_plugins" --task specdec) index
    local start=(--init-encoder-from "$verifier_file")
    [[ $drafter_start ]] && start=(--finetune-from-model "$drafter_start")
    for index in "${!drafters[@]}"; do
        processes=$drafter_cpu_processes train "${drafters[index]}" "$work/distilled" \
            "${plugin[@]}" --criterion glancing "${start[@]}" "${drafter_flags[@]}" \
            ${architectures:+--arch "${architectures[index]}"}
    done
    # The heads' weights stay float32. A worker would send each sentence through a file of its own.
    half=--amp train blockwise "$work/distilled" "${plugin[@]}" --arch blockwise \
        --criterion blockwise --verifier "$verifier_file" --num-workers 0 "${blockwise_flags[@]}"
}

stage_tune() { evaluate tune; }

stage_decode() { evaluate decode; }

stage_score() { evaluate score; }

# train NAME DATA FLAGS...: trains, then averages the best checkpoints into NAME.pt.
train() {
    local name=$1 launch=() hardware=(--num-workers 0)
    shift
    if ((gpus)); then
        hardware=("$half") # fairseq-train starts a process for each GPU by itself
        # fairseq unscales --amp's gradients twice, so a growing scale would swell Adam's epsilon.
        [[ $half == --amp ]] && hardware+=(--amp-scale-window 1000000000)
    elif ((${processes:-1} > 1)); then
        launch=("${torchrun[@]}" "$processes")
        hardware+=(--cpu --distributed-world-size "$processes" --distributed-backend gloo)
        hardware+=(--ddp-backend legacy_ddp)
    fi
    if [[ -d $work/$name ]]; then python -m specdec.training.checkpoints "$work/$name"; fi
    "${launch[@]}" fairseq-train "$@" -s "$source" -t "$target" --optimizer "$optimizer" \
        "${hardware[@]}" --save-dir "$work/$name" --keep-best-checkpoints "$averaged" \
        --no-epoch-checkpoints --skip-invalid-size-inputs-valid-test --log-format simple 2>&1 |
        tee -a "$work/$name.log"
    specdec average "$work/$name"/checkpoint.best_*.pt -o "$work/$name.pt" --dtype "$stored_dtype"
}

evaluate() {
    local given=() name
    [[ $corpus ]] && given=(--corpus "$corpus" --target "$target")
    for name in "${drafters[@]}"; do given+=(--drafter "$work/$name.pt"); done
    # The thresholds that speed up training would hide what memory decoding holds.
    env -u MALLOC_MMAP_THRESHOLD_ -u MALLOC_TRIM_THRESHOLD_ \
        python "$recipes/evaluate.py" "$1" --work "$work" "${given[@]}" "${experiment_flags[@]}" \
        -- "$data" --path "$verifier_file" -s "$source" -t "$target" $(joining_subwords) \
        "${generate_flags[@]}"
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
