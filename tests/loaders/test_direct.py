"""What is read without transformers, against transformers."""

import json
import shutil
import subprocess
import sys

import pytest
from tiny import ARTICLE, SENTENCES
from transformers import AutoConfig, AutoTokenizer

from specdec.loaders.direct import DirectTokenizer, direct_config
from specdec.loaders.families import FAMILIES
from specdec.loaders.hub import SMALL_FILES, Snapshot

PUBLISHED = ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"]
TEXTS = [
    *SENTENCES,
    ARTICLE,
    "",
    " a  b\t\n",
    "10000000 ....... </s> <mask><extra_id_3> \ufb01 日本",
]
TEXTS += ["it 's , is n't it ? ' so ' I 'm ! we 've , you 're ."]


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_tokenizer_is_the_one_that_transformers_builds(name):
    folder = Snapshot(name, SMALL_FILES).folder
    ours, theirs = DirectTokenizer.find(folder), AutoTokenizer.from_pretrained(folder)
    assert json.loads(ours.backend_tokenizer.to_str()) == json.loads(
        theirs.backend_tokenizer.to_str()
    )
    assert (ours.get_vocab(), ours.unk_token_id) == (theirs.get_vocab(), theirs.unk_token_id)
    for settings in ({"truncation": True, "max_length": 7}, {}, {"add_special_tokens": False}):
        expected = theirs(TEXTS, **settings)["input_ids"]
        assert ours(TEXTS, **settings)["input_ids"] == expected
        assert [ours(text, **settings)["input_ids"] for text in TEXTS] == expected
    for tokens in [*expected, [5, 10**5]]:
        assert ours.decode(tokens, True) == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("name", [*PUBLISHED, "t5", "t5-gated", "bart"])
def test_the_config_is_the_one_that_transformers_gives(name, tiny):
    folder = Snapshot(name, SMALL_FILES).folder if name in PUBLISHED else tiny(name)
    stored = json.loads((folder / "config.json").read_bytes())
    configure = FAMILIES[stored["model_type"]].configure
    assert configure(direct_config(stored)) == configure(AutoConfig.from_pretrained(folder))


@pytest.mark.parametrize(
    "change",
    [
        {"d_ff": None},
        {"d_model": 8.0},
        {"feed_forward_proj": "gated-silu"},
        {"num_attention_heads": 1},
        {"head_dim": 32},
        {"layer_norm_epsilon": "small"},
        {"relative_attention_max_distance": None},
    ],
)
def test_an_unusual_config_is_left_to_transformers(change, tiny):
    assert direct_config(json.loads((tiny("t5") / "config.json").read_bytes()) | change) is None


@pytest.mark.parametrize(
    "settings", [{"eos_token": "<pad>"}, {"truncation_side": "left"}, {"tokenizer_class": "Other"}]
)
def test_an_unusual_tokenizer_is_left_to_transformers(settings, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(Snapshot(PUBLISHED[0], SMALL_FILES).folder / name, tmp_path)
    assert DirectTokenizer.find(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert DirectTokenizer.find(tmp_path) is None


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("post_processor", {"cls": ["</s>", 2]}),
        ("pre_tokenizer", {"use_regex": False}),
        ("model", {"ignore_merges": True}),
    ],
)
def test_an_edited_pipeline_is_left_to_transformers(part, change, tmp_path):
    folder = Snapshot(PUBLISHED[2], SMALL_FILES).folder
    shutil.copy(folder / "config.json", tmp_path)
    stored = json.loads((folder / "tokenizer.json").read_bytes())
    stored[part] |= change
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    assert DirectTokenizer.find(tmp_path) is None


def test_a_line_of_t5_imports_no_transformers():
    program = (
        "import sys; from specdec.cli.main import main; main(['generate', sys.argv[1]]);"
        "sys.exit('transformers' in sys.modules)"
    )
    line = "translate English to German: The house is wonderful."
    command = [sys.executable, "-c", program, PUBLISHED[0]]
    done = subprocess.run(command, input=line, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Das Haus ist wunderbar.\n")
