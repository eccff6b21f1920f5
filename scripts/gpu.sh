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
  --from PACK   install from that folder; otherwise \`python\` must have specdec[dev]
  --corpus DIR  Multi30k as {train,valid,test}.{en,de}, which --pack otherwise downloads
  --stage NAME  tests, base, profile, sweeps or bench (default: all, in that order;
                base and sweeps need the corpus)
  --work DIR    holds the environment and the models between stages (default: gpu-work)
  --rehearse    take the same steps on a CPU, with tiny models
END
}

fail() {
    echo "error: $*" >&2
    exit 2
}

stage_tests() {
    local failed=0 with_fairseq=(tests/plugins/test_gpu_fairseq.py)
    : >"$out/tests.txt"
    # These tests choose the interpreter by themselves, where there is no GPU.
    run_tests tests/kernels/test_{triton,fusion}.py || failed=1
    without_interpreter run_tests tests/model/test_gpu.py || failed=1
    if python -c 'import fairseq' 2>/dev/null; then
        # Blockwise's tests train and decode on the CPU, so a rehearsal checks fairseq too.
        if $rehearse; then with_fairseq+=(tests/drafters/test_blockwise.py); fi
        run_tests "${with_fairseq[@]}" || failed=1
    fi
    return $failed
}

# Their time goes by Triton's compilations, which each take one core.
run_tests() {
    OMP_NUM_THREADS=1 python -m pytest --disable-plugin-autoload -p xdist -n auto \
        --maxprocesses 16 "$@" 2>&1 | tee -a "$out/tests.txt"
}

# Training and the main table are one stage, as a node may keep no file for the next job.
stage_base() {
    local name
    without_interpreter recipe "$models" --minutes 3 --until drafter "${recipe_flags[@]}"
    as_on_a_gpu experiments decode "$models" "$models" --block-sizes 8
    {
        cat "$models/results.md"
        printf '\n## The last validations\n\n'
        for name in verifier drafter blockwise; do
            echo "- $name: $(grep -F '| valid |' "$models/$name.log" | tail -n 1 | cut -d '|' -f 4-)"
        done
        echo
    } >"$out/base.md"
    python scripts/gpu_targets.py "$models" | tee -a "$out/base.md"
}

stage_profile() {
    choose_pair "$out/profile.md"
    as_on_a_gpu python scripts/gpu_profile.py "$pair/verifier.pt" --drafter "$pair/drafter.pt" \
        --device "$device" "${length_flags[@]}" 2>&1 | tee -a "$out/profile.md"
    check_warnings "$out/profile.md"
}

stage_sweeps() {
    local folder=$models
    choose_pair "$out/sweeps.md"
    if [[ $pair == "$shipped" ]]; then
        folder=$models-shipped
        recipe "$folder" --until prepare
    fi
    without_interpreter experiments score "$folder" "$pair" --block-sizes 4 8
    cat "$folder/results.md" >>"$out/sweeps.md"
    cp "$folder"/*.svg "$out"
    check_warnings "$out/sweeps.md"
}

stage_bench() {
    local text=data/captions.en dtype
    # Varied lines bring new shapes, which repeats would hide.
    if [[ $corpus ]]; then
        shorten_corpus
        text=$shortened/test.en
    fi
    for dtype in float32 float16 bfloat16; do
        without_interpreter python -m specdec bench "$shipped/verifier.pt" -i "$text" \
            --device "$device" --dtype $dtype --drafter "$shipped/drafter.pt" "${length_flags[@]}"
    done 2>&1 | tee "$out/bench.txt"
    as_on_a_gpu python scripts/synthetic.py --device "$device" "${synthetic_flags[@]}" 2>&1 |
        tee -a "$out/bench.txt"
    check_warnings "$out/bench.txt"
}

# check_warnings FILE: fails if its figures lack a kernel or the graphs, or include a recording.
check_warnings() {
    ! grep -E 'going on without .*which is slower|a timing includes' "$1" >&2
}

# as_on_a_gpu COMMAND...: in a rehearsal, it runs the GPU's code, with Triton's interpreter.
as_on_a_gpu() (
    if $rehearse; then export SPECDEC_SIMULATE_GPU=1 TRITON_INTERPRET=1; fi
    "$@"
)

# The same, for work that the interpreter is too slow for: a rehearsal pads, but runs no kernels.
without_interpreter() (
    if $rehearse; then export SPECDEC_TRITON=0; fi
    as_on_a_gpu "$@"
)

# choose_pair FILE: sets `pair`, and begins FILE with its name.
choose_pair() {
    if [[ -e $models/done/drafter ]]; then
        pair=$models
        printf '# The pair that the base stage trained\n\n' >"$1"
    else
        pair=$shipped
        printf '# The small pair that ships\n\n' >"$1"
    fi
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

# recipe WORK FLAGS...
recipe() {
    shorten_corpus
    # The recipe starts a process on every GPU, but its batches are sized for one.
    local gpus=${CUDA_VISIBLE_DEVICES-0}
    CUDA_VISIBLE_DEVICES=${gpus%%,*} scripts/recipes/multi30k.sh --corpus "$shortened" \
        --size base --work "$@"
}

# experiments STAGE WORK PAIR FLAGS...: runs evaluate.py up to STAGE.
experiments() {
    shorten_corpus
    python scripts/recipes/evaluate.py "$1" --work "$2" --drafter "$3/drafter.pt" "${@:4}" \
        --corpus "$shortened" --target de --betas 5 --sweep-lines 64 --rounds 1 \
        -- "$2/data-bin" --path "$3/verifier.pt" --remove-bpe=sentencepiece "${generate_flags[@]}"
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

((${#stages[@]})) || stages=(tests ${corpus:+base} profile ${corpus:+sweeps} bench)
for stage in "${stages[@]}"; do
    [[ $stage =~ ^(tests|base|profile|sweeps|bench)$ ]] ||
        fail "--stage takes tests, base, profile, sweeps or bench"
    [[ $corpus || ! $stage =~ base|sweeps ]] || fail "--stage $stage needs --from or --corpus"
done
: "${out:=$PWD/gpu-results}" "${work:=$PWD/gpu-work}"

device=cuda train_lines='$' test_lines=250 models=$work/base
shipped=checkpoints/multi30k.en-de
recipe_flags=() generate_flags=() length_flags=() synthetic_flags=()
if $rehearse; then
    models=$work/rehearsal device=cpu train_lines=64 test_lines=3
    recipe_flags=(--smoke --arch spec_drafter_small)
    generate_flags=(--max-len-b 5) length_flags=(--max-new-tokens 6)
    synthetic_flags=(--models tiny --batch-sizes 2 --tokens 4 --accuracies 0.8)
    export CUDA_VISIBLE_DEVICES=''
elif ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    fail "PyTorch finds no GPU (--rehearse tries the steps without one)"
fi

mkdir -p "$out"
cd "$root"
# A job that is stopped at its time limit must still leave what it has printed.
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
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
        "stage_$stage"
    )
    (($?)) && failed+=("$stage")
    set -e
    echo "== $stage took $SECONDS seconds" >&2
done
((${#failed[@]} == 0)) || fail "these stages failed: ${failed[*]}"
