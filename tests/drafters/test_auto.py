"""`--drafter auto`: its members, when they are built, and what its choice may depend on."""

import re

import pytest
import torch
from fairseq_tools import CAPTIONS, VERIFIER
from tiny import ARTICLE, DATA, SENTENCES

import specdec
from specdec.drafters import self_drafter
from specdec.drafters.attached.checkpoint import StoredDrafter
from specdec.drafters.task import Task
from specdec.engine import adaptive, policy
from specdec.io.reading import Input
from specdec.kernels.bindings import find_library
from specdec.loaders.opening import open_verifier

T5, PREFIX = "google-t5/t5-small", "translate English to German: "
needs_c = pytest.mark.skipif(not find_library(), reason="needs the C code")


@pytest.fixture(scope="module")
def t5():
    return specdec.load(T5, device="cpu")


def with_new_engine(generator):
    return generator.with_drafter(generator.drafter)


def names_in_auto(checkpoint, dtype="float32"):
    generator = specdec.Generator.open(checkpoint, "auto", "cpu", dtype)
    return list(generator.drafters_for([Input("", f"{PREFIX}Hello.")], {}))


def switch_at_every_pass(monkeypatch):
    """Each member in turn, and then none: far more often than any clock would have it."""
    turns = iter(range(10**6))

    def choose(selection):
        return [*selection.lengths, None][next(turns) % (len(selection.lengths) + 1)]

    monkeypatch.setattr(adaptive.Selection, "choose", choose)
    monkeypatch.setattr(policy, "_most_plain_passes", lambda _: 3)
    monkeypatch.setattr(policy, "_SETTLING_TOKENS", 0)
    monkeypatch.setattr(policy, "timed_costs", lambda model, _: policy.assumed_costs(model))


@needs_c
@pytest.mark.parametrize(
    ("model", "dtype", "expected"),
    [
        (T5, "float32", ["t5-small.en-de", "copy", "self"]),
        (T5, "int8", ["t5-small.en-de", "copy", "self"]),
        (VERIFIER, "float16", ["copy", "self"]),
    ],
)
def test_its_members(model, dtype, expected):
    assert names_in_auto(open_verifier(model), dtype) == expected


def test_a_model_of_the_same_size_with_other_weights_gets_no_shipped_drafter(monkeypatch):
    checkpoint = open_verifier(T5)
    read = checkpoint.weights()
    monkeypatch.setattr(checkpoint, "weights", lambda: lambda *key: read(*key).roll(1, 0))
    assert "t5-small.en-de" not in names_in_auto(checkpoint)


def test_a_member_is_built_at_its_first_draft_and_only_then(t5, monkeypatch):
    built, load = [], StoredDrafter.load
    monkeypatch.setattr(StoredDrafter, "load", lambda *a: built.append("shipped") or load(*a))
    monkeypatch.setattr(self_drafter, "RoundedDecoder", lambda _: built.append("self"))
    generator = with_new_engine(t5)
    assert not built
    for text in SENTENCES[:2]:
        [result] = generator.generate([text], prefix=PREFIX, max_new_tokens=12)
        assert result.passes < len(result.token_ids)
    assert built == ["shipped"]


@needs_c
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_member_is_the_same_whatever_the_default_dtype_when_it_is_built(dtype, t5, monkeypatch):
    def passes():
        switch_at_every_pass(monkeypatch)
        results = with_new_engine(t5).generate(SENTENCES[:2], prefix=PREFIX, block_size=5)
        return [(result.text, result.passes) for result in results]

    expected = passes()
    torch.set_default_dtype(dtype)
    try:
        assert passes() == expected
    finally:
        torch.set_default_dtype(torch.float32)


@needs_c
@pytest.mark.parametrize(
    "options", [{}, {"beam": 3}, {"sample": True, "seed": 1}, {"block_size": 3}], ids=str
)
def test_switching_between_members_changes_no_bit(options, t5, monkeypatch):
    settings = {"prefix": PREFIX, "batch_size": 2, "max_new_tokens": 16, **options}
    plain = t5.with_drafter("none")
    expected = plain.generate(SENTENCES[:4], **settings | {"block_size": None})
    switch_at_every_pass(monkeypatch)
    generator = with_new_engine(t5)
    assert generator.generate(SENTENCES[:4], **settings) == expected
    used = generator._engine.drafters_used()
    assert "t5-small.en-de" in used
    assert ("self" in used) == ("beam" not in options)


@pytest.mark.parametrize("options", [{}, {"beta": 2}], ids=str)
def test_the_graph_step_takes_it_too(options, monkeypatch):
    monkeypatch.setenv("SPECDEC_NATIVE", "0")
    monkeypatch.setenv("SPECDEC_STATIC", "1")
    settings = {"prefix": PREFIX, "max_new_tokens": 10, **options}
    generator = specdec.load(T5, drafter="t5-small.en-de", device="cpu")
    expected = [each.text for each in generator.generate(SENTENCES[:2], **settings)]
    switch_at_every_pass(monkeypatch)
    auto = generator.with_drafter("auto")
    results = auto.generate(SENTENCES[:2], **settings)
    assert [each.text for each in results] == expected
    assert "t5-small.en-de" in auto._engine.drafters_used()


@needs_c
@pytest.mark.parametrize("options", [{"beta": 5, "tau": 3}, {"sample": True, "lenience": 0.3}])
def test_where_drafts_affect_the_text_no_clock_or_batch_has_a_say(options, t5, monkeypatch):
    # The shipped drafter is poor at French, so the requests switch drafters.
    monkeypatch.setattr(Task, "fits", lambda *_: True)
    t5 = t5.with_drafter("auto")
    settings = {"prefix": "translate English to French: ", "max_new_tokens": 24, **options}
    settings |= {"seed": 1} if "sample" in options else {}
    monkeypatch.setattr(policy, "Selection", None)
    generator = with_new_engine(t5)
    alone = generator.generate(SENTENCES[:5], batch_size=1, **settings)
    together = generator.generate(SENTENCES[:5], batch_size=3, **settings)
    assert together == alone
    assert [each.passes for each in together] == [each.passes for each in alone]
    assert "copy" in generator._engine.drafters_used()


def test_with_no_shipped_drafter_relaxed_acceptance_gives_the_text_of_copy(tiny):
    options = {"beta": 50, "tau": 4, "max_new_tokens": 40, "max_source_tokens": 64}
    auto, copy = (specdec.load(tiny("bart"), drafter=d, device="cpu") for d in ("auto", "copy"))
    assert auto.generate([ARTICLE, *CAPTIONS], **options) == copy.generate(
        [ARTICLE, *CAPTIONS], **options
    )


@needs_c
def test_a_member_that_does_not_fit_in_memory_is_left_out(monkeypatch, caplog):
    def fails(_):
        raise MemoryError

    monkeypatch.setattr(self_drafter, "RoundedDecoder", fails)
    expected = specdec.load(VERIFIER, drafter="none", device="cpu").generate(CAPTIONS)
    switch_at_every_pass(monkeypatch)
    assert specdec.load(VERIFIER, device="cpu").generate(CAPTIONS, batch_size=1) == expected
    assert caplog.messages == ["there is no memory for the drafter self, so it is left out"]


def test_the_closing_summary_says_what_it_used(command):
    flags = ["-i", DATA / "captions.en", "--prefix", PREFIX, "--max-new-tokens", 4]
    code, _, summary = command("generate", T5, *flags, "--batch-size", 1, "--device", "cpu")
    assert code == 0
    assert re.search(r"drafted by t5-small\.en-de in \d+%", summary)
    assert "drafted by" not in command("generate", VERIFIER, *flags[:2], "--drafter", "copy")[2]
