"""A source past the model's limit is refused, and cut only on request or to measure and train."""

import json
import re

import pytest
from tiny import ARTICLE, POSITIONS, SENTENCES

import specdec
from specdec.engine.engine import Engine
from specdec.loaders.tokenizer import Tokenizer

REFUSAL = rf"has \d+ tokens, and the model reads {POSITIONS}: .*max.source.tokens.*`summarize`"
LONG = ARTICLE[:500]


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in").write_text(f"{SENTENCES[0]}\n{LONG}\n")
    return path


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that are tokenized as sources."""
    texts, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *a: texts.append(a[1]) or encode(*a))
    return texts


@pytest.mark.parametrize(
    "call",
    [
        lambda generator: generator.generate(["a", LONG], batch_size=1),
        lambda generator: list(generator.generate_iter([LONG])),
        lambda generator: generator.stream(LONG),
        lambda generator: generator.rescore([LONG], ["a"]),
    ],
)
def test_the_api_refuses_before_any_pass(call, bart):
    passes = bart._engine.times.passes
    with pytest.raises(specdec.SpecDecError, match=REFUSAL):
        call(bart)
    assert bart._engine.times.passes == passes


@pytest.mark.parametrize(("name", "limit"), [("bart", POSITIONS), ("t5", 4096)])
def test_the_limit_is_exact(name, limit, tiny):
    generator = specdec.load(tiny(name), device="cpu")
    fitting = " the" * (limit - generator.checkpoint.tokenizer.count_tokens(""))
    assert not generator.generate([fitting], max_new_tokens=2)[0].source_truncated
    with pytest.raises(
        specdec.SpecDecError, match=f"{limit + 1} tokens, and the model reads {limit}"
    ):
        generator.generate([f"{fitting} the"])


@pytest.mark.parametrize("name", ["generate", "rescore"])
def test_a_command_refuses_before_the_weights_load(name, source, tiny, command, monkeypatch):
    monkeypatch.delattr(Engine, "load")
    targets = ["-t", source] * (name == "rescore")
    code, out, err = command(name, tiny("bart"), "-i", source, *targets)
    assert (code, out) == (2, "")
    assert re.search(f"line 2 {REFUSAL}", err)


def test_on_error_empty_skips_a_long_line(source, tiny, command):
    flags = ["--on-error", "empty", "--format", "jsonl"]
    code, out, err = command("generate", tiny("bart"), "-i", source, *flags)
    assert [bool(json.loads(row)["token_ids"]) for row in out.splitlines()] == [True, False]
    assert code == 0
    assert re.search(f"line 2 {REFUSAL}", err)


def test_a_long_blank_line_is_still_blank(source, tiny, command):
    source.write_text(" \t" * 500 + "\n")
    assert command("generate", tiny("bart"), "-i", source)[:2] == (0, "\n")


@pytest.mark.parametrize(("name", "limit"), [("bart", POSITIONS), ("t5", 512)])
def test_distillation_cuts_to_the_trained_length_and_says_so(name, limit, source, tiny, command):
    source.write_text(f"{ARTICLE}\n{SENTENCES[0]}\n")
    flags = ["-o", source.with_name("out"), "--max-new-tokens", 2]
    code, _, err = command("distill", tiny(name), "-i", source, *flags)
    assert code == 0
    assert f"is truncated to {limit}" in err


def test_generate_tokenizes_each_text_once(bart, tokenized):
    bart.generate(SENTENCES, max_new_tokens=1)
    assert tokenized == SENTENCES


@pytest.mark.parametrize("unit", ["word ", "?! "])
def test_only_the_start_of_a_huge_text_is_tokenized(unit, bart, tokenized):
    options = {"max_source_tokens": POSITIONS, "max_new_tokens": 3}
    assert bart.generate([unit * 200_000], **options) == bart.generate([unit * 100], **options)
    with pytest.raises(specdec.SpecDecError, match="has at least"):
        bart.generate([unit * 200_000])
    assert max(map(len, tokenized)) < 100_000
