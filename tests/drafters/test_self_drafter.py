"""The verifier's rounded decoder as its drafter."""

import pytest
from fairseq_tools import CAPTIONS, VERIFIER
from tiny import ARTICLE, DATA, SENTENCES

import specdec
from specdec.drafters import self_drafter
from specdec.kernels.bindings import find_library

pytestmark = pytest.mark.skipif(not find_library(), reason="needs the C code")


def outputs(results):
    return [(result.token_ids, result.log_probs) for result in results]


def tokens_per_pass(results):
    return sum(len(each.token_ids) for each in results) / sum(each.passes for each in results)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize("name", ["bart", "t5", "t5-gated", "marian", "m2m100"])
def test_its_writes_to_the_shared_cache_change_no_bit_of_the_output(name, dtype, tiny):
    plain, drafted = (
        specdec.load(tiny(name), drafter=drafter, dtype=dtype, device="cpu")
        for drafter in ("none", "self")
    )
    texts = [*SENTENCES[:4], ARTICLE[:300]]
    # Up to the last position or, with T5, until the cache grows in the middle of a draft.
    length = 70 if "t5" in name else 64
    # An encoder that computes in bfloat16 rounds by its batch, so there all must start together.
    batch_size = len(texts) if dtype == "bfloat16" else 3
    options = {"min_new_tokens": length, "max_new_tokens": length, "batch_size": batch_size}
    options["max_source_tokens"] = None if "t5" in name else 64
    expected = outputs(plain.generate(texts, **options))
    for block_size in (None, 1, 14):
        results = drafted.generate(texts, block_size=block_size, **options)
        assert outputs(results) == expected
    assert tokens_per_pass(results) > 1.2


@pytest.fixture(scope="module")
def trained():
    return specdec.load(VERIFIER, drafter="self", device="cpu")


def test_most_of_its_guesses_are_right_on_a_trained_model(trained):
    assert tokens_per_pass(trained.generate(CAPTIONS, block_size=7)) > 5


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_shortlist_drafts_nearly_as_well_as_the_whole_vocabulary(dtype, monkeypatch):
    """T5's states have a few features that are a hundred times the size of the rest."""
    plain = specdec.load("google-t5/t5-small", drafter="none", dtype=dtype, device="cpu")
    task = {"target_lang": "de", "block_size": 7}
    shortlisted = tokens_per_pass(plain.with_drafter("self").generate(CAPTIONS, **task))
    monkeypatch.setattr(self_drafter, "_FEWEST_GROUPS", 10**6)
    monkeypatch.setattr(self_drafter, "_MOST_GROUPS", 10**6)
    whole = tokens_per_pass(plain.with_drafter("self").generate(CAPTIONS, **task))
    assert shortlisted > 0.95 * whole > 5


def test_it_follows_the_logit_rules(trained):
    rules = {"no_repeat_ngram_size": 1, "min_new_tokens": 30, "max_new_tokens": 30}
    assert tokens_per_pass(trained.generate(CAPTIONS, block_size=7, **rules)) > 3


@pytest.mark.parametrize(
    "options", [{"sample": True, "seed": 1, "lenience": 0.5}, {"beta": 3, "tau": 1}]
)
def test_a_draft_that_affects_the_text_does_not_depend_on_the_batch(options, trained):
    alone = trained.generate(CAPTIONS, batch_size=1, **options)
    assert trained.generate(CAPTIONS, batch_size=5, **options) == alone
    assert tokens_per_pass(alone) > 2


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_p": 0.9}])
def test_its_drafts_change_no_seeded_sample(options, trained):
    options = {"sample": True, "seed": 2, **options}
    drafted = trained.generate(CAPTIONS, block_size=7, **options)
    assert drafted == specdec.load(VERIFIER, drafter="none").generate(CAPTIONS, **options)
    assert tokens_per_pass(drafted) > 3


def test_tune_measures_it(command):
    flags = ["--drafter", "self", "--block-size", 3, "--device", "cpu", "--timed-lines", 4]
    code, report, _ = command("tune", VERIFIER, "-i", DATA / "captions.en", *flags)
    assert code == 0
    row = next(line for line in report.splitlines() if line.startswith("| self"))
    assert float(row.split("|")[2]) > 0.8  # its acceptance rate


def test_it_is_refused_without_the_c_code(tiny, monkeypatch):
    monkeypatch.setenv("SPECDEC_NATIVE", "0")
    with pytest.raises(specdec.SpecDecError, match="drafter self needs"):
        specdec.load(tiny("bart"), drafter="self", device="cpu")


def test_beam_search_is_refused(trained):
    with pytest.raises(specdec.SpecDecError, match="does not draft for beam search"):
        trained.generate(CAPTIONS, beam=2)
