#!/usr/bin/env bash
# Test and time the GPU path, in stages that download nothing. docs/hardware.md describes them.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
source "$root/scripts/offline.sh"

usage() {
    cat <<END
usage: $0 [FOLDER] [--from PACK | --corpus DIR] [--stage NAME]... [--work DIR] [--rehearse]
       $0 --pack PACK [--corpus DIR]

  FOLDER        gets the results (default: gpu-results)
  --pack PACK   on a machine that is online, gather what an offline one lacks
  --from PACK   install from that folder; otherwise \`python\` must have specdec and pytest
  --corpus DIR  Multi30k as {train,valid,test}.{en,de}, which --pack otherwise downloads
  --stage NAME  tests, base, sweeps or bench (default: all; base and sweeps need the corpus)
  --work DIR    holds the environment and the models between stages (default: gpu-work)
  --rehearse    take the same steps on a CPU, with tiny models
END
}

fail() {
    echo "error: $*" >&2
    exit 2
}

stage_tests() {
    local tests=(tests/model/test_gpu.py)
    if [[ $from ]] || python -c 'import fairseq' 2>/dev/null; then
        # Blockwise's tests train and decode on the CPU, so a rehearsal checks fairseq too.
        tests+=(tests/plugins/test_gpu_fairseq.py tests/drafters/test_blockwise.py)
    fi
    python -m pytest "${tests[@]}" | tee "$out/tests.txt"
}

# Training and the main table are one stage, as a node may keep no file for the next job.
stage_base() {
    experiments decode
    cp "$models/results.md" "$out/base.md"
}

stage_sweeps() {
    experiments score
    cp "$models"/{results.md,*.svg} "$out"
}

stage_bench() {
    local pair=checkpoints/multi30k.en-de text=data/captions.en dtype
    # Varied lines bring new shapes, which repeats would hide.
    if [[ $corpus ]]; then
        shorten_corpus
        text=$shortened/test.en
    fi
    for dtype in float32 float16 bfloat16; do
        python -m specdec bench $pair/verifier.pt -i "$text" --device "$device" --dtype $dtype \
            --drafter $pair/drafter.pt --json "$out/multi30k.$dtype.json" |
            tee "$out/multi30k.$dtype.txt"
    done
    python scripts/synthetic.py --device "$device" "${synthetic_flags[@]}" |
        tee "$out/synthetic.txt"
}

# Stock fairseq takes minutes for the whole dev and test sets.
shorten_corpus() {
    local name last
    # It is named by its content, so that the recipe refuses to go on with another corpus.
    shortened=$work/corpus-$(cat "$corpus"/{train,valid,test}.* | cksum | cut -d ' ' -f 1)
    mkdir -p "$shortened"
    for name in {train,valid,test}.{en,de}; do
        last=$test_lines
        [[ $name == train.* ]] && last=$train_lines
        gzip -dcf "$(corpus_file "$corpus" "$name")" | sed -n "1,${last}p" >"$shortened/$name"
    done
}

corpus_file() {
    [[ -f $1/$2.gz ]] && echo "$1/$2.gz" || echo "$1/$2"
}

# experiments STAGE: trains the pair unless that is done, and runs evaluate.py up to STAGE.
experiments() {
    shorten_corpus
    (
        # The recipe starts a process on every GPU, but its batches are sized for one.
        gpus=${CUDA_VISIBLE_DEVICES-0}
        export CUDA_VISIBLE_DEVICES=${gpus%%,*}
        scripts/recipes/multi30k.sh --corpus "$shortened" --work "$models" --size base \
            --minutes 3 --until drafter "${recipe_flags[@]}" | tee -a "$out/training.txt"
    )
    python scripts/recipes/evaluate.py "$1" --work "$models" --corpus "$shortened" \
        --target de --block-sizes 8 --betas 5 --sweep-lines 64 --rounds 1 \
        -- "$models/data-bin" --path "$models/verifier.pt" --remove-bpe=sentencepiece \
        "${generate_flags[@]}"
}

out='' work='' pack='' from='' corpus='' stages=() rehearse=false
while (($#)); do
    case $1 in
    -h | --help) usage && exit ;;
    --rehearse) rehearse=true && shift && continue ;;
    --pack | --from | --corpus | --stage | --work) [[ ${2:-} ]] || fail "$1 needs a value" ;;
    -*) fail "unknown argument $1 (see --help)" ;;
    *)
        [[ $out ]] && fail "give one folder for the results, not two"
        out=$(realpath -m "$1") && shift && continue
        ;;
    esac
    case $1 in
    --stage) stages+=("$2") ;;
    *) printf -v "${1#--}" %s "$(realpath -m "$2")" ;;
    esac
    shift 2
done
[[ $from && $corpus ]] && fail "a pack holds the corpus: give one of --from and --corpus"
[[ ! $from || -f $from/$packages ]] || fail "$from is not a pack: make one with --pack"
[[ $from ]] && corpus=$from/multi30k
if [[ $corpus ]]; then
    for name in {train,valid,test}.{en,de}; do
        [[ -f $(corpus_file "$corpus" "$name") ]] || fail "$corpus lacks $name"
    done
fi

if [[ $pack ]]; then
    if [[ $out$work$from${stages[*]} ]] || $rehearse; then fail "--pack takes only --corpus"; fi
    make_pack "$pack" "$corpus"
    exit
fi

((${#stages[@]})) || stages=(tests ${corpus:+base sweeps} bench)
for stage in "${stages[@]}"; do
    [[ $stage =~ ^(tests|base|sweeps|bench)$ ]] || fail "--stage takes tests, base, sweeps or bench"
    [[ $corpus || ! $stage =~ base|sweeps ]] || fail "--stage $stage needs --from or --corpus"
done
: "${out:=$PWD/gpu-results}" "${work:=$PWD/gpu-work}"

device=cuda train_lines='$' test_lines=250 recipe_flags=() generate_flags=() synthetic_flags=()
models=$work/base
if $rehearse; then
    models=$work/rehearsal device=cpu train_lines=64 test_lines=8
    recipe_flags=(--smoke --arch spec_drafter_small) generate_flags=(--max-len-b 8)
    synthetic_flags=(--models t5-base --batch-sizes 1 --tokens 4 --accuracies 0.8)
    export CUDA_VISIBLE_DEVICES=''
elif ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    fail "PyTorch finds no GPU (--rehearse tries the steps without one)"
fi

mkdir -p "$out"
cd "$root"
export HF_HUB_OFFLINE=1
if [[ $from ]]; then
    install_pack "$from" "$work/venv"
    export VIRTUAL_ENV=$work/venv PATH=$work/venv/bin:$PATH
fi
# A failure does not stop the later stages, as time on a GPU is scarce.
failed=()
for stage in "${stages[@]}"; do
    echo "== $stage" >&2
    SECONDS=0
    set +e
    (
        set -e
        # A rehearsal decodes with the CUDA-graph step too. The tests choose their own.
        if $rehearse && [[ $stage != tests ]]; then export SPECDEC_NATIVE=0 SPECDEC_STATIC=1; fi
        "stage_$stage"
    )
    (($?)) && failed+=("$stage")
    set -e
    echo "== $stage took $SECONDS seconds" >&2
done
((${#failed[@]} == 0)) || fail "these stages failed: ${failed[*]}"
