"""The commands that each release ran, and how to compare with what it wrote."""

import json
import re
import shutil
from pathlib import Path

import fairseq_tools
import pytest
import torch

import fairseq_plugins
import specdec

ROOT = Path(__file__).resolve().parents[2]
RELEASES = Path(__file__).resolve().parent
CAPTIONS = (ROOT / "data" / "captions.en").read_text("utf-8").splitlines()
USER_DIR = fairseq_plugins.__path__[0]

# Release 767601a ran the commands below, in a folder that `lay_out` had filled.
VERIFIER = "model/verifier.pt"
ON_CAPTIONS = f"{VERIFIER} -i captions.en --device cpu"
STOPPED_RUNS = {
    "greedy": "",
    "sampled": "--sample --seed 7 --num-samples 2 --drafter captions.ngrams --block-size 3",
    "own-seed": "--sample --top-k 5 --drafter attached --format jsonl",
    "unnamed-drafter": "--sample --seed 7",
    "relaxed": "--beta 3 --tau 2 --drafter independent.pt --block-size 4",
    "beams": "--beam 3 --nbest 2 --no-repeat-ngram-size 2 --bad-words-ids 8,16 --max-new-tokens 9",
}
DISTILL = f"distill {ON_CAPTIONS} --keep-states --part-size 4 -o"
SMALL_ATTACHED = """--decoder-embed-dim 16 --decoder-layers 1 --decoder-attention-heads 2 --lr 0.02
    --warmup-updates 2 --max-sentences 4 --max-update 202 --save-interval-updates 200
    --plasma-path plasma"""
TRAIN = f"train {ON_CAPTIONS} --keep-work --fairseq-args='{SMALL_ATTACHED}' -o"
# Today that run goes on with no --fairseq-args, as its checkpoint holds those settings.
TRAIN_ON = f"train {ON_CAPTIONS} --keep-work -o"
SMALL_INDEPENDENT = """--task specdec --criterion glancing --block-size 4 --encoder-layers 1
    --decoder-layers 1 --encoder-embed-dim 4 --encoder-ffn-embed-dim 32 --encoder-attention-heads 1
    --max-source-positions 40 --max-target-positions 40 --dropout 0 --label-smoothing 0
    --prefixes 4 --lr 0.02 --save-interval 999 --validate-interval 999 --no-epoch-checkpoints
    --plasma-path plasma"""
ATTACHED_CHECKPOINT = "stopped/work/checkpoints/checkpoint_last.pt"
ATTACHED = f"""{SMALL_ATTACHED} --task specdec --verifier {VERIFIER} --arch attached_drafter
    --criterion anchored --optimizer muon --lr-scheduler timed --save-interval 999
    --validate-interval 999 --no-epoch-checkpoints"""
DRAFTERS = ["attached", ATTACHED_CHECKPOINT, "independent.pt", "averaged.pt", "captions.ngrams"]
SCORE = "score -i greedy.out -r captions.de --format json"
REPORTS = {
    "bench.json": f"""bench {ON_CAPTIONS} -r captions.de --limit 2 --drafter captions.ngrams
        --block-size 3 --peers --threads 1 --sweep 2 --report report.html --json -""",
    "score.json": f"{SCORE} --metrics bleu chrf compound-bleu rouge",
    "comparison.json": f"{SCORE} --baseline relaxed.out --resamples 50 --seed 1",
}

# Release b272426 ran these, and `TRAIN`.
BLOCKWISE = f"""--task specdec --verifier {VERIFIER} --arch blockwise --criterion blockwise
    --block-size 4 --decoder-ffn-embed-dim 12 --lr 0.01 --save-interval 999 --validate-interval 999
    --no-epoch-checkpoints --plasma-path plasma"""
LATER_DRAFTERS = ["attached", "blockwise.pt"]
# The last line of long.en is past the 256 positions of the verifier, and past T5's 512 tokens.
LONG_TEXT = "\n".join([*CAPTIONS[:3], " ".join(CAPTIONS * 5), ""])
_ON_LONG_TEXT = "-i long.en --device cpu --format jsonl --max-new-tokens 12 --resume"
CUT_RUNS = {
    "fairseq": f"generate {VERIFIER} {_ON_LONG_TEXT} -o fairseq.out",
    "t5": f"generate google-t5/t5-small --target-lang de {_ON_LONG_TEXT} -o t5.out",
}
TRANSLATE = f"translate {VERIFIER} short.en --device cpu --max-new-tokens 3 --report"


def lay_out(folder):
    (folder / "model").symlink_to(ROOT / "checkpoints" / "multi30k.en-de")
    for name in ("captions.en", "captions.de"):
        shutil.copy(ROOT / "data" / name, folder)


def read_json(name):
    return json.loads(Path(name).read_text("utf-8"))


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_keeps(new, old, varying=None, path=""):
    """`new` may have more keys. Where the path matches `varying`, only the type must stay."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), f"{path} has lost {old.keys() - new.keys()}"
        for key in old:
            assert_keeps(new[key], old[key], varying, f"{path}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), path
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_keeps(*pair, varying, f"{path}/{index}")
    elif varying and re.search(varying, path):
        assert type(new) is type(old), path
    else:
        # Another CPU rounds in another way.
        assert new == (pytest.approx(old, abs=1e-3) if isinstance(old, float) else old), path


def assert_same_results(new, old):
    assert_keeps(new, old, varying="passes")


def drafted(drafter):
    return f"generate {ON_CAPTIONS} --drafter {drafter} --block-size 4 --format jsonl"


def guesses(drafter):
    """When every draft is kept, the output of a text that it has not learnt is the drafter's."""
    generator = specdec.load(fairseq_tools.VERIFIER, drafter=drafter, device="cpu")
    texts = [" ".join(reversed(caption.split())) for caption in CAPTIONS]
    results = generator.generate(texts, block_size=4, beta=4000, tau=99, max_new_tokens=16)
    return [result.token_ids for result in results]


def resuming(name):
    return f"generate {ON_CAPTIONS} -o {name}.out --resume {STOPPED_RUNS[name]}"


def updates(checkpoint):
    """fairseq adds an entry for each run that went on from the one before."""
    return [entry["num_updates"] for entry in checkpoint["optimizer_history"]]


def fairseq_train(line, folder):
    """The figures of its one validation."""
    data, *flags = line.split()
    [figures] = fairseq_tools.train(data, folder, "--user-dir", USER_DIR, *flags)
    return figures


def assert_went_on(new_file, old_file):
    new, old = torch.load(new_file), torch.load(old_file)
    assert updates(new) == [*updates(old), updates(old)[-1] + 2]
    _assert_two_more_updates(new["model"], new["last_optimizer_state"], old)


def assert_stopped_run_goes_on(run, released):
    run(f"{TRAIN_ON} stopped")
    new = torch.load("stopped/work/checkpoints/newest.pt")
    assert (new["updates"], new["settings"]["lr"], new["settings"]["max_sentences"]) == (
        202,
        0.02,
        4,
    )
    _assert_two_more_updates(
        new["weights"], new["optimizer"], torch.load(released / ATTACHED_CHECKPOINT)
    )
    record, earlier = (read_json(each / "stopped/work/train.json") for each in (Path(), released))
    for decided in ("plan", "training_seconds"):  # these go by the clock, so new ones would differ
        assert_keeps(record[decided], earlier[decided])
    passes = sum(row["passes"] for row in rows(run(drafted("stopped"))))
    assert passes < 1.2 * read_json(released / "passes.json")["attached"]


def _assert_two_more_updates(weights, optimizer, old):
    # The optimizer's state goes by the order of the weights, and not by their names.
    assert [name for name in weights if name in old["model"]] == list(old["model"])
    for index, state in old["last_optimizer_state"]["state"].items():
        [counter] = state.keys() & {"step", "steps"}
        assert optimizer["state"][index][counter] == state[counter] + 2
    learnt = [name for name in old["model"] if name.endswith("weight")]
    new_weights, old_weights = (
        torch.cat([each[name].flatten() for name in learnt]) for each in (weights, old["model"])
    )
    assert 0 < (new_weights - old_weights).norm() < 0.1 * old_weights.norm()
