# The steps that the recipes share. A recipe sources this file, calls `read_flags`, sets its
# languages and settings, and calls `run_recipe`. docs/recipes.md describes the stages.
set -euo pipefail

recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$recipes/../.." && pwd)
# An active environment that has fairseq comes before the checkout's.
for environment in "$root/.venv" ${VIRTUAL_ENV:+"$VIRTUAL_ENV"}; do
    if [[ -x $environment/bin/fairseq-train ]]; then PATH=$environment/bin:$PATH; fi
done
stages=(prepare verifier fine-tune distill drafter tune decode score)
known_architectures=(spec_drafter_{6_6,12_2,small,causal} block block_{base,6e6d512})
torchrun=(torchrun --standalone --local-addr 127.0.0.1 --no-python --nproc-per-node)

# Defaults, which a recipe may override.
recipe_arguments=''
sizes=()
optimizer=adam
default_drafter=spec_drafter_6_6
drafter_start=''
splices=0
averaged=10
verifier_metric=loss
half=--fp16
stored_dtype=float32
subword_flags=()
dictionary_flags=(--joined-dictionary)
distill_flags=()
glancing_flags=()
fine_tune_flags=(--lr 5e-4 --max-tokens 4096 --dropout 0.1)
generate_flags=()
experiment_flags=()
blockwise_flags=(
    --block-size 25 --lr 1e-3 --lr-scheduler timed --decay-share 1 --warmup-updates 500
    --max-update 100000 --max-tokens 8192
)

fail() {
    echo "error: $*" >&2
    exit 2
}

usage() {
    cat <<END
usage: $0 ${recipe_arguments}--work DIR (--corpus DIR | --data-bin DIR) [--verifier MODEL]
           [--fine-tune N] [--teacher MODEL] [--start MODEL] [--arch NAME]... [--updates N]
           [--until STAGE] [--smoke]

  --work DIR       where everything is written; run the same command again to go on
  --corpus DIR     raw text: {train,valid,test}.LANGUAGE, gzipped or not
  --data-bin DIR   your own output of fairseq-preprocess, in place of --corpus
  --verifier MODEL a fairseq checkpoint or a Hugging Face model, in place of training one
  --fine-tune N    first train a fairseq verifier on its own outputs, for N updates
  --teacher MODEL  another model for that data, whose outputs the drafters learn from
  --start MODEL    the model whose weights the drafter starts from (default: the verifier)
  --arch NAME      the drafter's architecture; repeat it to train several and compare them
  --updates N      for each drafter and for the Blockwise heads, in place of the recipe's
  --until STAGE    stop after one of: ${stages[*]}
  --smoke          tiny models and a few updates, to try the steps
END
    if ((${#sizes[@]})); then
        echo "  --size SIZE      one of: ${sizes[*]} (default: ${sizes[0]})"
    fi
    if [[ ${sizes[*]} == *base* ]]; then
        echo "  --minutes N      with --size base, the time to train all the models in"
    fi
}

read_flags() {
    work='' corpus='' data_bin='' verifier='' last_stage=score smoke=false
    teacher='' start='' fine_tune='' updates='' architectures=() size='' minutes=''
    while (($#)); do
        case $1 in
        -h | --help) usage && exit ;;
        --smoke) smoke=true && shift && continue ;;
        --work | --corpus | --data-bin | --verifier | --teacher | --start | --fine-tune) ;;
        --arch | --updates | --until) ;;
        --size) ((${#sizes[@]})) || fail "this recipe has one size, and takes no $1" ;;
        --minutes) [[ ${sizes[*]} == *base* ]] || fail "this recipe counts updates, and takes no $1" ;;
        *) fail "unknown argument $1 (see --help)" ;;
        esac
        [[ ${2:-} ]] || fail "$1 needs a value"
        case $1 in
        --until) last_stage=$2 ;;
        --work) work=$(realpath -m "$2") ;;
        --corpus) corpus=$(existing "$2") ;;
        --data-bin) data_bin=$(existing "$2") ;;
        --verifier) verifier=$(model "$2") ;;
        --teacher) teacher=$(model "$2") ;;
        --start) start=$(model "$2") ;;
        --fine-tune) fine_tune=$2 ;;
        --updates) updates=$2 ;;
        --arch) architectures+=("$2") ;;
        --size) size=$2 ;;
        --minutes) minutes=$2 ;;
        esac
        shift 2
    done
    [[ $work ]] || fail "--work is needed (see --help)"
    [[ $corpus && $data_bin || ! $corpus$data_bin ]] && fail "give one of --corpus and --data-bin"
    [[ -f $teacher && ! $data_bin ]] && fail "--teacher needs the --data-bin that it was trained on"
    [[ $minutes =~ ^([1-9][0-9]{0,5})?$ ]] || fail "--minutes takes a whole number from 1"
    [[ $fine_tune =~ ^([1-9][0-9]{0,8})?$ ]] || fail "--fine-tune takes a whole number from 1"
    [[ $updates =~ ^([1-9][0-9]{0,8})?$ ]] || fail "--updates takes a whole number from 1"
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

# A path becomes absolute. Anything else, unless it looks like a path, is a name on the hub.
model() {
    if [[ -e $1 || $1 == [/.]* || $1 == *.pt ]]; then existing "$1"; else echo "$1"; fi
}

run_recipe() {
    hugging_face=false
    [[ $verifier && ! -f $verifier ]] && hugging_face=true
    check_verifier
    local run="$(basename "$0") $source-$target smoke=$smoke ${corpora:-$corpus} $data_bin $verifier"
    run+="${teacher:+ teacher=$teacher}${architectures:+ arch=${architectures[*]}}"
    run+="${start:+ start=$start}${fine_tune:+ fine-tune=$fine_tune}${updates:+ updates=$updates}"
    [[ $size == short ]] && run+=" size=$size"
    remember "$run${minutes:+ size=$size minutes=$minutes}"
    data=${data_bin:-$work/data-bin}
    first_verifier=${verifier:-$work/verifier.pt} verifier_file=${verifier:-$work/verifier.pt}
    [[ $fine_tune ]] && verifier_file=$work/fine-tuned.pt
    fine_tune_flags=(--max-update "$fine_tune" --warmup-updates 20 "${fine_tune_flags[@]}")
    # The first drafter is the one that the main table is about.
    ((${#architectures[@]})) || architectures=("$default_drafter")
    drafters=(drafter)
    for name in "${architectures[@]:1}"; do name=${name// --/-} && drafters+=("drafter-${name// /-}"); done
    [[ $minutes ]] && share_minutes
    $smoke && shrink
    drafter_flags+=(${updates:+--max-update "$updates"})
    blockwise_flags+=(${updates:+--max-update "$updates"})
    for stage in "${stages[@]}"; do
        if [[ ! -e $work/done/$stage && ($stage != fine-tune || $fine_tune) ]]; then
            echo "== $stage" >&2
            SECONDS=0 trainings=()
            "stage_${stage/-/_}"
            if ((${#trainings[@]})); then python "$recipes/train.py" "${trainings[@]}"; fi
            echo "$SECONDS seconds" >"$work/done/$stage"
        fi
        if [[ $stage == "$last_stage" ]]; then break; fi
    done
}

check_verifier() {
    if $hugging_face; then
        [[ $corpus ]] || fail "a Hugging Face verifier reads raw text: give --corpus"
        [[ ! $fine_tune ]] || fail "--fine-tune needs a fairseq verifier"
    elif [[ $teacher && ! -f $teacher ]]; then
        fail "a Hugging Face --teacher needs a Hugging Face verifier"
    elif [[ $verifier && $corpus ]]; then
        local beside=$(dirname "$verifier")
        subword_flags=(--model "$beside/sentencepiece.bpe.model")
        dictionary_flags=(--srcdict "$beside/dict.$source.txt" --tgtdict "$beside/dict.$target.txt")
        [[ -f ${subword_flags[1]} && -f ${dictionary_flags[1]} && -f ${dictionary_flags[3]} ]] ||
            fail "--verifier needs the --data-bin that it was trained on, or beside it" \
                "its dictionaries and sentencepiece.bpe.model"
    fi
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
    brief+=(--validate-interval 2 --save-interval 2)
    blockwise_flags+=("${brief[@]}")
    local shallow=(--encoder-layers 1 --decoder-layers 1)
    verifier_flags+=("${brief[@]}" "${shallow[@]}" --{encoder,decoder}-{embed-dim=16,ffn-embed-dim=32})
    verifier_flags+=(--{encoder,decoder}-attention-heads=2)
    # Its width is that of the model that it starts from.
    drafter_flags+=("${brief[@]}")
    fine_tune_flags+=("${brief[@]}")
    [[ $drafter_start ]] || drafter_flags+=("${shallow[@]}")
    subword_flags+=(--size 300)
    distill_flags+=(--min-new-tokens 1 --max-new-tokens 9)
    if $hugging_face; then
        generate_flags+=(--min-new-tokens 1 --max-new-tokens 9)
    else
        generate_flags+=(--min-len 1 --max-len-a 0 --max-len-b 8)
    fi
    experiment_flags+=(--smoke)
    experiment_flags+=(--block-sizes 2 --betas 2 --taus 1 --batch-sizes 1 --rounds 1 --sweep-lines 1)
}

# accumulating MAX_TOKENS TOKENS: prints flags for updates of TOKENS tokens, on any number of GPUs.
accumulating() {
    local at_once=$(($1 * (gpus ? gpus : 1)))
    echo --max-tokens "$1" --update-freq $((($2 + at_once - 1) / at_once))
}

stage_prepare() {
    [[ $data_bin ]] || $hugging_face && return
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
    train verifier -- "$data" --criterion label_smoothed_cross_entropy --label-smoothing 0.1 \
        "${choice[@]}" "${verifier_flags[@]}"
}

# A verifier that has learned from its own outputs is easier to draft for.
stage_fine_tune() {
    distill "$first_verifier" "$data" "$work/first-distilled"
    averaged=1 optimizer=adam train fine-tuned --fine-tune "$first_verifier" -- "$work/first-distilled" \
        --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --valid-subset distilled_valid \
        --user-dir "$root/fairseq_plugins" --lr-scheduler timed --clip-norm 1 \
        --upsample-primary 1 "${fine_tune_flags[@]}"
}

stage_distill() {
    local sources=$data
    if ((splices)) && ! $hugging_face; then
        sources=$work/spliced
        python "$recipes/splice.py" "$data" "$sources" --language "$source" --rounds "$splices"
    fi
    distill "${teacher:-$verifier_file}" "$sources" "$work/distilled"
}

# distill MODEL DATA_BIN OUTPUT. A Hugging Face model reads the corpus instead.
distill() {
    local launch=() input=(--data-bin "$2" --source-lang "$source" --target-lang "$target")
    ((gpus > 1)) && launch=("${torchrun[@]}" "$gpus")
    $hugging_face && input=(-i "$(in_corpus "train.$source")" --valid "$(in_corpus "valid.$source")")
    "${launch[@]}" specdec distill "$1" "${input[@]}" -o "$3" "${distill_flags[@]}"
}

in_corpus() {
    if [[ -e $corpus/$1.gz ]]; then echo "$corpus/$1.gz"; else echo "$corpus/$1"; fi
}

stage_drafter() {
    local optimizer=${drafter_optimizer:-$optimizer} averaged=$averaged
    # A learning rate that falls to 0 leaves nothing to average.
    [[ ${drafter_flags[*]} == *timed* ]] && averaged=1
    local plugin=(-- "$work/distilled" --user-dir "$root/fairseq_plugins" --task specdec) index
    local first=(--init-encoder-from "${start:-$verifier_file}") loss
    [[ $drafter_start ]] && first=(--finetune-from-model "$drafter_start")
    for index in "${!drafters[@]}"; do
        loss=(--criterion glancing "${glancing_flags[@]}")
        [[ ${architectures[index]} == spec_drafter_causal* ]] && loss=(--criterion all_prefixes)
        # An architecture may come with flags, so it is split into words.
        train "${drafters[index]}" "${plugin[@]}" --arch ${architectures[index]} "${loss[@]}" \
            "${first[@]}" "${drafter_flags[@]}"
    done
    # The heads' weights stay float32. A worker would send each sentence through a file of its own.
    half=--amp train blockwise "${plugin[@]}" --arch blockwise --criterion blockwise \
        --verifier "$verifier_file" --num-workers 0 "${blockwise_flags[@]}"
}

stage_tune() { evaluate; }

stage_decode() { evaluate; }

stage_score() { evaluate; }

# train NAME [FLAGS OF train.py] -- DATA FLAGS...: has the stage end by training NAME.pt, unless
# that is there.
train() {
    local name=$1 hardware=(--num-workers 0) languages=(-s "$source" -t "$target")
    shift
    [[ -e $work/$name.pt && -e $work/$name/checkpoint_last.pt ]] && return
    $hugging_face && languages=()
    if ((gpus)); then
        hardware=("$half") # fairseq-train starts a process for each GPU by itself
        # fairseq unscales --amp's gradients twice, so a growing scale would swell Adam's epsilon.
        [[ $half == --amp ]] && hardware+=(--amp-scale-window 1000000000)
    fi
    trainings+=(
        "$work/$name.pt" --dtype "$stored_dtype" "$@" "${languages[@]}" --optimizer "$optimizer"
        "${hardware[@]}" --keep-best-checkpoints "$averaged" --no-epoch-checkpoints
        --skip-invalid-size-inputs-valid-test --log-format simple ';'
    )
}

# The first call runs all the last stages that were asked for, so that they share one process.
evaluate() {
    [[ ${evaluated:-} ]] && return
    local given=() decoded name
    [[ $corpus ]] && given=(--corpus "$corpus" --target "$target")
    for name in "${drafters[@]}"; do given+=(--drafter "$work/$name.pt"); done
    if $hugging_face; then
        given+=(--source "$source") decoded=("$verifier_file")
    else
        decoded=("$data" --path "$verifier_file" -s "$source" -t "$target" $(joining_subwords))
    fi
    # The thresholds that speed up training would hide what memory decoding holds.
    env -u MALLOC_MMAP_THRESHOLD_ -u MALLOC_TRIM_THRESHOLD_ \
        python "$recipes/evaluate.py" "$last_stage" --work "$work" "${given[@]}" \
        "${experiment_flags[@]}" -- "${decoded[@]}" "${generate_flags[@]}"
    evaluated=true
}

# Prints the flag that joins the data's subwords. Their kind is detected from the dictionary.
joining_subwords() {
    if grep -q '^▁' "$data/dict.$target.txt"; then
        echo --remove-bpe=sentencepiece
    elif grep -q '@@ ' "$data/dict.$target.txt"; then
        echo --remove-bpe=subword_nmt
    fi
}

# The SpecDec authors' optimizer and schedule for the drafter. Their glancing is the default.
authors_drafter_flags=(
    --block-size 25 --label-smoothing 0.1
    --adam-betas '(0.9, 0.999)' --adam-eps 1e-6 --weight-decay 0.01 --clip-norm 5
    --lr-scheduler inverse_sqrt --warmup-init-lr 1e-7
)
