"""Beam search against transformers', with drafters that are right, wrong and absent."""

import json
import random
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch
from attached_tools import Untrained
from reference import assert_same_beams
from tiny import DATA, SENTENCES

import specdec
from specdec.decoding.acceptance import Strict
from specdec.decoding.request import Request, Settings
from specdec.engine import engine
from specdec.loaders.fairseq.data_bin import TokenFile
from specdec.options import BeamSettings

TEXTS = SENTENCES[:4]
LIMIT = {"max_new_tokens": 16}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bart", {}),
        ("bart", {"length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 2}),
        ("bart", {"length_penalty": 0.5, "early_stopping": "never", "forced_bos_token_id": 0}),
        ("bart", {"length_penalty": -1.0, "min_new_tokens": 5, "repetition_penalty": 1.5}),
        ("t5", {"length_penalty": 0.0}),
        ("marian", {}),
    ],
    ids=str,
)
def test_the_n_best_are_transformers(name, settings, tiny, reference, either_kernels):
    expected = [reference(name).beams(text, 3, **LIMIT, **settings) for text in TEXTS]
    for drafter, more in (("none", {}), ("copy", {"block_size": 2}), (tiny(name), {})):
        generator = specdec.load(tiny(name), drafter=drafter, device="cpu")
        results = generator.generate(
            TEXTS, beam=3, nbest=3, batch_size=3, **LIMIT, **settings, **more
        )
        for index, each in enumerate(expected):
            assert_same_beams(results[3 * index : 3 * index + 3], each)


def test_right_drafts_save_passes(scripted, reference):
    """This drafter knows each beam's greedy continuation."""
    settings = {"beam": 2, "min_new_tokens": 20, "max_new_tokens": 20}
    [plain] = scripted(lambda *_: []).generate(TEXTS[:1], block_size=1, **settings)
    assert plain.passes == 20

    @cache
    def greedy_after(output):
        start = {"decoder_input_ids": reference("bart").as_prompt(output)}
        return (
            reference("bart").greedy(TEXTS[0], min_new_tokens=4, max_new_tokens=5, **start).tokens
        )

    generator = scripted(lambda _, output, limit: greedy_after(tuple(output))[len(output) :][:4])
    [drafted] = generator.generate(TEXTS[:1], block_size=4, **settings)
    assert drafted == plain
    assert drafted.passes < 17


@pytest.mark.parametrize("seed", range(3))
def test_any_draft_leaves_the_result_alone(seed, scripted):
    draws, settings = random.Random(seed), {"beam": 2 + seed, "nbest": 2, **LIMIT}
    plain = scripted(lambda *_: []).generate(TEXTS, **settings)
    likely = [token for result in plain for token in result.token_ids] + [-1, 10**9]
    generator = scripted(lambda *_: draws.choices(likely, k=draws.randrange(6)))
    drafted = generator.generate(TEXTS, block_size=1 + 2 * seed, batch_size=3, **settings)
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]


def test_the_attached_drafter_follows_beams(tiny, bart, tmp_path):
    generator = specdec.load(
        tiny("bart"), drafter=Untrained(tiny("bart")).save(tmp_path), device="cpu"
    )
    drafted, plain = (g.generate(TEXTS, beam=3, block_size=3, **LIMIT) for g in (generator, bart))
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]


def test_one_beam_is_greedy(bart):
    assert bart.generate(TEXTS, beam=1, nbest=1, **LIMIT) == bart.generate(TEXTS, **LIMIT)


def test_every_input_gets_n_outputs(bart):
    """A forced EOS leaves one output, and a blank line none."""
    results = bart.generate(["", "a"], beam=3, nbest=2, max_new_tokens=1)
    assert [each.token_ids for each in results] == [[], [], [2], [2]]


def test_the_checkpoints_beam_settings_are_the_defaults(own_bart, bart, command):
    stated = {"length_penalty": -2.0, "early_stopping": True}
    path = own_bart / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | stated | {"num_beams": 3}))
    flags = ["-i", DATA / "sentences.en", "--max-new-tokens", 16, "--beam", 3]
    _, out, err = command("generate", own_bart, *flags, "--format", "jsonl")
    got = [json.loads(line)["token_ids"] for line in out.splitlines()]
    assert got == [each.token_ids for each in bart.generate(SENTENCES, beam=3, **LIMIT, **stated)]
    assert got != [each.token_ids for each in bart.generate(SENTENCES, beam=3, **LIMIT)]
    assert "num_beams" not in err


def test_distillation(tiny, bart, command, tmp_path):
    text = ["-i", DATA / "sentences.en", "--valid", DATA / "sentences.en", "--max-new-tokens", 16]
    run = ["distill", tiny("bart"), *text, "--beam", 3, "--part-size", 5]
    assert command(*run, "--nbest", 2, "-o", tmp_path / "two")[0] == 0
    sources, targets = (
        TokenFile(tmp_path / f"two/train.source-target.{s}") for s in ("source", "target")
    )
    expected = bart.generate(SENTENCES, beam=3, nbest=2, **LIMIT)
    assert [targets[i] for i in range(len(targets))] == [each.token_ids for each in expected]
    assert sources[0] == sources[1] != sources[2]
    assert "no --nbest" in command(*run, "--nbest", 2, "--keep-states", "-o", tmp_path / "no")[2]


def test_kept_states_are_those_of_the_best_output(bart):
    def decoded(rules, **settings):
        settings = Settings(Strict(), keeps_states=True, **settings)
        return bart._engine.complete([Request([0, 30, 40, 2], rules, settings)])[0].outputs[0]

    rules = bart.checkpoint.rules
    best = decoded(rules, beams=BeamSettings(size=3))
    again = decoded(replace(rules, forced_prefix=tuple(best.tokens)))
    assert len(best.states) == 4 + len(best.tokens)
    torch.testing.assert_close(best.states, again.states, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 0}, "beam"),
        ({"nbest": 2}, "nbest needs beam"),
        ({"beam": 2, "nbest": 3}, "more than beam"),
        ({"beam": 1, "length_penalty": 1}, "length_penalty needs beam"),
        ({"beam": 2, "length_penalty": 1e9}, "length_penalty"),
        ({"beam": 2, "early_stopping": "soon"}, "early_stopping"),
        ({"beam": 2, "sample": True}, "cannot go with sample"),
        ({"beam": 2, "beta": 2}, "cannot go with beta"),
        ({"beam": 2, "suppress_tokens": list(range(400))}, "ban every token"),
    ],
)
def test_mistakes(options, message, bart):
    with pytest.raises(specdec.SpecDecError, match=message):
        bart.generate(["a"], **options)


@pytest.mark.parametrize("length_penalty", [0.0, 2.0])
def test_rows_have_their_line_rank_tokens_and_score(
    length_penalty, command, tiny, reference, tmp_path
):
    texts, theirs = [SENTENCES[0], "", SENTENCES[1]], reference("bart")
    (tmp_path / "in").write_text("\n".join(texts))
    flags = (
        f"--format jsonl --max-new-tokens 9 --beam 3 --nbest 3 --length-penalty {length_penalty}"
    )
    _, out, _ = command("generate", tiny("bart"), "-i", tmp_path / "in", *flags.split())
    rows = list(map(json.loads, out.splitlines()))
    assert [(row["line"], row["rank"]) for row in rows] == list(product([1, 2, 3], repeat=2))
    expected = theirs.beams(texts[2], 3, max_new_tokens=9, length_penalty=length_penalty)
    for row, (tokens, score) in zip(rows[6:], expected, strict=True):
        assert row["tokens"] == theirs.tokenizer.convert_ids_to_tokens(tokens)
        assert row["score"] == pytest.approx(score, abs=1e-3)


def test_without_beams_the_score_is_the_log_probability(bart, reference):
    [result] = bart.generate(SENTENCES[:1], max_new_tokens=9)
    expected = reference("bart").greedy(SENTENCES[0], max_new_tokens=9)
    assert result.score == pytest.approx(sum(expected.log_probs), abs=1e-2)


@pytest.mark.parametrize("seed", range(12))
def test_the_search_in_c_equals_the_one_in_python(seed, scripted, monkeypatch):
    """Both get the C code's scores, and the same drafts, so even their passes are equal."""
    draws = random.Random(seed)
    size, pick = draws.choice([2, 3, 5, 70]), draws.choice
    beams = BeamSettings(size, 2, pick([-1.0, 0.0, 1.0, 2.0]), pick([True, False, "never"]))
    settings = Settings(
        Strict(), beams=beams, block_size=3, batch_size=4, ranks_like_fairseq=seed % 2 == 1
    )
    rules = replace(
        scripted(lambda *_: []).checkpoint.rules,
        max_new_tokens=9,
        eos_tokens=(2, *draws.sample(range(4, 300), pick([0, 40]))),
        forced_prefix=pick([(), (7, 8)]),
        penalties=pick([(), ((7, 1.5),)]),
        no_repeat_ngram_size=pick([0, 1]),
    )
    sources = [[0, *draws.choices(range(4, 300), k=5), 2] for _ in range(5)]
    known = {}

    def decoded():
        own = scripted(lambda _, output, limit: known.get(tuple(output), [])[:limit])._engine
        return own.complete([Request(source, rules, settings) for source in sources])

    for request in decoded():
        tokens = request.outputs[0].tokens
        known |= {tuple(tokens[:length]): tokens[length:] for length in range(len(tokens))}
    in_c = decoded()
    monkeypatch.setattr(engine, "NativeBeamStep", engine.TorchBeamStep)
    for ours, theirs in zip(in_c, decoded(), strict=True):
        assert ours.accepted_lengths == theirs.accepted_lengths
        for one, other in zip(ours.outputs, theirs.outputs, strict=True):
            assert (one.tokens, one.finish_reason) == (other.tokens, other.finish_reason)
            expected = [other.score, *other.log_probs]
            assert [one.score, *one.log_probs] == pytest.approx(expected, abs=1e-4, rel=1e-5)
