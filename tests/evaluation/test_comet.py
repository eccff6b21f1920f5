"""COMET's set-up and worker with a stand-in for the library, and on request with the real one."""

import gzip
import json
import os
import re
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

import pytest
from filelock import FileLock

from specdec.cli.main import main
from specdec.evaluation.comet import environment

TEXTS = {
    "src": ["The house is very small.", "Greetings!", "It rains today."],
    "hyp": ["Das Haus ist sehr klein.", "Grüße!", "Es regnet."],
    "old": ["Das Haus ist sehr klein.", "Hallo", "Heute Regen"],
    "ref": ["Das Haus ist winzig.", "Viele Grüße!", "Heute regnet es."],
}
SCORE = "score -i hyp -r ref -s src --metrics comet --format json"
STAND_INS = {
    "torch.py": """
class cuda:
    is_available = bool
class backends:  # as on Apple silicon
    class mps:
        is_available = lambda: True
""",
    "huggingface_hub.py": "def snapshot_download(name):\n    raise OSError('offline\\nmore')",
    "unbabel_comet-9.9.dist-info/METADATA": "Name: unbabel-comet\nVersion: 9.9",
    # The checkpoint holds an expression for a sample's score.
    "comet.py": """
import json, os, types

def load_from_checkpoint(path):
    print("chatter")
    rule = path.read_text()
    def predict(samples, num_workers, **settings):
        assert num_workers, "there COMET sets a fork context, which needs workers"
        with open("calls", "a") as calls:
            print(json.dumps(samples), file=calls)
        return types.SimpleNamespace(scores=[eval(rule, globals(), s) for s in samples])
    return types.SimpleNamespace(
        predict=predict, hparams={}, requires_references=lambda: rule != "unreferenced"
    )
""",
}


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for name, lines in TEXTS.items():
        Path(name).write_text("\n".join(lines), "utf-8")

    def run(arguments):
        capfd.readouterr()
        return main(arguments.split()), *capfd.readouterr()

    return run


@pytest.fixture
def refusal(command):
    def run(arguments):
        code, out, err = command(arguments)
        assert (code, out) == (2, "")
        assert re.fullmatch("specdec: error: .*\n", err)
        return err

    return run


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv(environment.FOLDER_VARIABLE, str(tmp_path / "env"))
    return tmp_path / "env"


@pytest.fixture
def pip(root, monkeypatch):
    """Set-up gets a real environment with the stand-ins. Gives the list of pip's arguments."""
    real_run, calls = subprocess.run, []

    def run(command, **settings):
        if command[1:3] == ["-m", "venv"]:
            venv.create(command[3], symlinks=os.name != "nt")
        elif command[1:3] == ["-m", "pip"]:
            calls.append(command[3:])
            [packages] = root.glob("venv/[Ll]ib/**/site-packages")
            for name, text in STAND_INS.items():
                (packages / name).parent.mkdir(exist_ok=True)
                (packages / name).write_text(text)
        else:
            return real_run(command, **settings)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(environment, "_PYTHONS", ("{}.{}".format(*sys.version_info),))
    return calls


@pytest.fixture
def checkpoint(pip, command):
    assert command("setup comet")[0] == 0
    path = Path("model/checkpoints/model.ckpt")
    path.parent.mkdir(parents=True)
    path.write_text("len(mt) / 100")
    return path


def test_set_up_takes_our_version_of_torch(checkpoint, pip):
    [arguments] = pip
    assert f"torch=={version('torch').split('+')[0]}" in arguments


def test_texts_reach_the_model_and_scores_come_back(checkpoint, command):
    Path("src.gz").write_bytes(gzip.compress(" \r\n".join(TEXTS["src"]).encode("utf-16-le")))
    code, out, err = command(f"{SCORE} --comet-model model -s src.gz --source-encoding utf-16-le")
    assert (code, err) == (0, "")
    assert json.loads(out)["comet"] == {
        "name": "COMET",
        "score": 13.3333,
        "signature": "nrefs:1|model:model|scale:100|unbabel-comet:9.9",
        "format_version": 1,
    }
    samples = json.loads(Path("calls").read_text())
    for key, name in {"src": "src", "mt": "hyp", "ref": "ref"}.items():
        assert [sample[key] for sample in samples] == TEXTS[name]


def test_a_comparison_loads_once_and_scores_shared_outputs_once(checkpoint, command):
    Path("old").write_text("Das Haus ist sehr klein.\nJa\nRegen")
    found = json.loads(command(f"{SCORE} --comet-model {checkpoint} --baseline old")[1])["comet"]
    assert (found["comparison"]["difference"], found["comparison"]["baseline_score"]) == (
        3,
        10.3333,
    )
    assert len(json.loads(Path("calls").read_text())) == 5


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("1 / 0", "cannot run the COMET model .*ZeroDivisionError"),
        ("float('nan')", "did not give a number"),
        ("unreferenced", "would ignore the references"),
        ("os.write(2, b'\\nlast words') and os._exit(3)", "exit code 3: last words"),
    ],
)
def test_a_failing_model(rule, message, checkpoint, refusal):
    checkpoint.write_text(rule)
    assert re.search(message, refusal(f"{SCORE} --comet-model model"))


def test_a_model_that_cannot_be_had(checkpoint, refusal):
    assert "download the COMET model Unbabel/wmt22-comet-da: OSError: offline" in refusal(SCORE)
    assert "neither a path" in refusal(f"{SCORE} --comet-model model/absent.ckpt")
    checkpoint.unlink()
    assert "cannot load" in refusal(f"{SCORE} --comet-model model")


def test_a_missing_or_unfinished_environment_names_the_command(pip, refusal, monkeypatch):
    assert "is missing: run `specdec setup comet`" in refusal(SCORE)
    monkeypatch.setitem(STAND_INS, "comet.py", "raise SystemExit(1)")
    assert "could not import COMET" in refusal("setup comet")
    assert "is incomplete: run `specdec setup comet`" in refusal(SCORE)


def test_set_up_mends_a_damaged_environment(checkpoint, root, command, refusal):
    next(root.glob("venv/**/torch.py")).unlink()
    assert "damaged, so run `specdec setup comet`" in refusal(f"{SCORE} --comet-model model")
    assert command("setup comet")[0] == command(f"{SCORE} --comet-model model")[0] == 0


def test_set_up_spares_a_folder_that_is_not_its_own(pip, root, refusal):
    (root / "venv").mkdir(parents=True)
    assert "holds other files" in refusal("setup comet")
    assert os.listdir(root) == ["venv"]


def test_one_set_up_runs_at_a_time(checkpoint, root, refusal):
    with FileLock(root / "running.lock"):
        assert "is at work" in refusal("setup comet")


def test_an_unfit_python_is_refused_before_anything_is_made(root, refusal, monkeypatch):
    assert "cannot run absent" in refusal("setup comet --python absent")
    monkeypatch.setattr(environment, "_PYTHONS", ("3.0",))
    assert "--python python3.0" in refusal("setup comet")
    assert not root.exists()


# A tiny untrained model of wmt22-comet-da's class, and its scores before it was saved.
BUILD = """
import json, sys
import pytorch_lightning, sentencepiece, torch, transformers, yaml
from comet.models import RegressionMetric

texts = json.load(sys.stdin)
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(sum(texts.values(), [])), model_prefix="pieces",
    vocab_size=60, hard_vocab_limit=False,
)
transformers.XLMRobertaTokenizer("pieces.model").save_pretrained("encoder")
transformers.XLMRobertaConfig(
    vocab_size=64, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
).save_pretrained("encoder")
torch.manual_seed(0)
model = RegressionMetric(
    pretrained_model="encoder", load_pretrained_weights=False, hidden_sizes=[8]
)
saved = {"state_dict": model.state_dict(), "hyper_parameters": dict(model.hparams)}
saved["pytorch-lightning_version"] = pytorch_lightning.__version__
torch.save(saved, "model/checkpoints/model.ckpt")
with open("model/hparams.yaml", "w") as file:
    yaml.dump(dict(model.hparams), file)
scores = {}
for name in ("hyp", "old"):
    rows = zip(texts["src"], texts[name], texts["ref"])
    scores[name] = model.predict([dict(zip(("src", "mt", "ref"), r)) for r in rows], gpus=0).scores
with open("expected", "w") as file:
    json.dump(scores, file)
"""


@pytest.mark.skipif(not os.environ.get("SPECDEC_TEST_COMET"), reason="needs SPECDEC_TEST_COMET=1")
def test_the_real_library(command):
    Path("model/checkpoints").mkdir(parents=True)
    build = [environment.find_python(), "-I", "-c", BUILD]
    subprocess.run(build, input=json.dumps(TEXTS), text=True, check=True)
    expected = {k: 100 * fmean(v) for k, v in json.loads(Path("expected").read_text()).items()}
    assert abs(expected["hyp"] - expected["old"]) > 0.01

    code, out, err = command(f"{SCORE} --comet-model model --baseline old")
    assert (code, err) == (0, "")
    result = json.loads(out)["comet"]
    found = {"hyp": result["score"], "old": result["comparison"]["baseline_score"]}
    assert found == pytest.approx(expected, abs=1e-3)
