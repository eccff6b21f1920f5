"""The GPU's path on a CPU: the same tokens, from passes that are traced once and then replayed."""

import itertools
import random
import shutil
import weakref
from dataclasses import replace
from typing import ClassVar

import pytest
import torch
import transformers as hf
from attached_tools import Untrained
from fairseq_tools import BIDIRECTIONAL, CAPTIONS, DRAFTER, VERIFIER
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_greedy
from safetensors.torch import load_file, save_file
from scripted import Scripted
from tiny import ARTICLE, DATA, POSITIONS, SENTENCES
from torch.fx.experimental.proxy_tensor import make_fx

import specdec
from specdec.decoding import acceptance
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.tensor_rules import ruled_scores
from specdec.decoding.torch_step import TorchStep
from specdec.kernels.fusion import tensors_in
from specdec.model import backend, cuda, recording
from specdec.model.cache import PaddedCache

# A CUDA graph can hold none of these: they copy from the host, or wait for the device.
UNRECORDABLE = ("lift_fresh", "_local_scalar_dense", "nonzero", "unique", "masked_select")


class Tracer:
    """Stands in for CUDA's recorder. Like a graph, a trace keeps no Python, only operators."""

    traced: ClassVar[list] = []

    def record(self, function):
        outputs = function()
        trace = make_fx(lambda: tensors_in(function()))()
        operators = {str(node.target) for node in trace.graph.nodes}
        assert not [name for name in operators if any(bad in name for bad in UNRECORDABLE)]
        self.traced.append(function.func)

        def replay():
            for output, new in zip(tensors_in(outputs), trace(), strict=True):
                output.copy_(new)
            return outputs

        return replay

    def start_afresh(self):
        pass


@pytest.fixture
def load(monkeypatch):
    """As for a GPU: plain layers, and the CUDA-graph step unless `static` is false."""
    monkeypatch.setenv("SPECDEC_NATIVE", "0")
    monkeypatch.setattr(backend, "cpu_kernels", lambda *_: [])

    def loaded(model, drafter="copy", static=True, **settings):
        monkeypatch.setenv("SPECDEC_STATIC", str(int(static)))
        return specdec.load(model, drafter=drafter, device="cpu", **settings)

    return loaded


@pytest.fixture
def traced(monkeypatch):
    monkeypatch.setattr(recording, "recorder_for", lambda device: Tracer())
    monkeypatch.setattr(acceptance, "top_tokens", lambda scores: scores.argmax(dim=-1))
    monkeypatch.setattr(Tracer, "traced", [])
    return Tracer.traced


def spare_step(generator):
    return generator._engine._scheduler._spares[TorchStep].step


def drafter_named(kind, name, tiny, folder):
    if kind == "attached":
        return Untrained(tiny(name)).save(folder)
    return tiny(name) if kind == "model" else kind


@pytest.mark.parametrize("kind", ["none", "copy", "model", "attached"])
@pytest.mark.parametrize("name", ["bart", "t5-gated"])
def test_it_is_greedy(name, kind, load, tiny, reference, tmp_path):
    texts, cut = (
        [*SENTENCES[:4], ARTICLE[:400]],
        {"max_source_tokens": reference(name).source_limit},
    )
    rules = {"max_new_tokens": 20, "no_repeat_ngram_size": 3}
    generator = load(tiny(name), drafter_named(kind, name, tiny, tmp_path))
    for batch_size in (3, 1):
        for text, result in zip(
            texts, generator.generate(texts, batch_size=batch_size, **cut, **rules), strict=True
        ):
            assert_greedy(result, reference(name).greedy(text, **rules))
    assert isinstance(spare_step(generator).cache, PaddedCache)


@pytest.mark.parametrize(("drafter", "size"), [("none", None), ("copy", 2), (DRAFTER, 3)])
def test_a_forced_prefix_takes_one_pass_as_without_graphs(drafter, size, load):
    # Requests join at different times, so some are in their prefix while others draft.
    options = {"target_prefix": "Auf dem Bild ist zu sehen:", "block_size": size, "batch_size": 3}
    static, general = (load(VERIFIER, drafter, on).generate(CAPTIONS, **options) for on in (1, 0))
    assert [(r.token_ids, r.passes) for r in static] == [(r.token_ids, r.passes) for r in general]
    assert all(result.passes < len(result.token_ids) - 5 for result in static)


def test_a_wide_batchs_caches_take_no_long_source(load, tiny):
    generator, options = load(tiny("t5"), tiny("t5")), {"batch_tokens": 512, "max_new_tokens": 3}
    generator.generate(SENTENCES, **options)
    generator.generate([ARTICLE], max_source_tokens=512, **options)
    step = spare_step(generator)
    assert step.cache.source.shape[1] == step.drafter.proposers[0].cache.source.shape[1] == 1


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_single_line_that_runs_out_of_memory_gets_a_fresh_cache(error, load, tiny, monkeypatch):
    generator = load(tiny("t5"))
    expected = generator.generate(SENTENCES, max_new_tokens=3)[0]

    def no_room(length):
        raise error

    monkeypatch.setattr(spare_step(generator).cache, "reserve", no_room)
    assert generator.generate(SENTENCES[:1], max_new_tokens=3)[0].token_ids == expected.token_ids


def test_an_overflow_in_an_idle_slot_fails_no_later_request(load, tiny):
    generator = load(tiny("t5"))
    expected = generator.generate(SENTENCES[:4], max_new_tokens=5)
    with torch.inference_mode():
        spare_step(generator).cache.target[:, 3] = torch.nan
    found = generator.generate(SENTENCES[:4], max_new_tokens=5)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]


@pytest.mark.parametrize("name", ["bart", "t5"])
def test_outputs_up_to_the_last_position_and_past_the_first_cache(name, load, tiny, reference):
    count = POSITIONS if name == "bart" else 80
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    [result] = load(tiny(name), tiny(name)).generate(SENTENCES[:1], block_size=6, **lengths)
    assert_greedy(result, reference(name).greedy(SENTENCES[0], **lengths))
    assert result.passes < count / 4


class Wild(Scripted):
    """Trees of likely tokens, with parents and confidence that need not make sense."""

    def draft(self, state, rows):
        draws = [random.Random(repr(row.tokens)) for row in rows]
        tokens = [each.choices([2, 10, 11, 12, 13, -1, 10**6], k=6) for each in draws]
        parents = [[each.randint(-2, index) for index in range(6)] for each in draws]
        confidence = [each.choices([0.05, 0.9, 1, 7], k=6) for each in draws]
        lengths = torch.tensor([each.randint(-1, 9) for each in draws])
        return specdec.Draft(
            torch.tensor(tokens),
            lengths,
            torch.tensor(parents),
            confidence=torch.tensor(confidence).float(),
        )


@pytest.mark.parametrize("size", [{}, {"block_size": 6}])
def test_relaxed_acceptance_of_any_tree_is_as_without_graphs(size, load, tiny):
    options = {"beta": 300, "tau": 6, "max_new_tokens": 20, "batch_size": 3, **size}
    static, general = (
        load(tiny("bart"), Wild(), on).generate(SENTENCES[:7], **options) for on in (1, 0)
    )
    assert [(r.token_ids, r.passes) for r in static] == [(r.token_ids, r.passes) for r in general]
    assert any(result.passes < len(result.token_ids) for result in static)


@pytest.mark.parametrize(
    ("model", "drafter", "texts"),
    [
        (VERIFIER, DRAFTER, CAPTIONS[:5]),
        ("google-t5/t5-small", "t5-small.en-de", [f"translate English to German: {CAPTIONS[0]}"]),
    ],
    ids=["independent", "attached"],
)
def test_trained_drafters_draft_as_well_as_without_graphs(model, drafter, texts, load):
    static, general = (
        load(model, drafter, on).generate(texts, block_size=7, batch_size=3) for on in (1, 0)
    )
    assert [each.token_ids for each in static] == [each.token_ids for each in general]
    assert sum(each.passes for each in static) <= sum(each.passes for each in general) + 1


@pytest.mark.parametrize("kind", ["copy", "model", "attached", "independent"])
def test_draft_and_verify_are_one_graph_each_and_one_read(
    kind, load, traced, tiny, tmp_path, monkeypatch
):
    model, drafter = VERIFIER, BIDIRECTIONAL
    if kind != "independent":
        model, drafter = tiny("t5"), drafter_named(kind, "t5", tiny, tmp_path)
    options = {"max_new_tokens": 9, "min_new_tokens": 8, "block_size": 1, "no_repeat_ngram_size": 2}
    options |= {"repetition_penalty": 1.2, "bad_words_ids": [[5, 6]], "batch_size": 1}
    expected = load(model, drafter, static=False).generate(CAPTIONS[:2], **options)
    generator = load(model, drafter)
    generator.generate(CAPTIONS[:2], **options)
    drafting = {"copy": set(), "model": {"_draft_into"}}.get(kind, {"_read_sources", "_draft_into"})
    assert {each.__name__ for each in traced} == {"_read", "_verify"} | drafting

    reads, recorded, advance, tolist = [], len(traced), TorchStep.run, torch.Tensor.tolist

    def counting(*arguments):
        with monkeypatch.context() as during:
            during.setattr(torch.Tensor, "tolist", lambda t: reads.append(t) or tolist(t))
            for name in ("item", "cpu", "__bool__", "__int__", "__index__"):
                during.setattr(torch.Tensor, name, None)
            return advance(*arguments)

    monkeypatch.setattr(TorchStep, "run", counting)
    results = generator.generate(CAPTIONS[:2], **options)
    assert [each.token_ids for each in results] == [each.token_ids for each in expected]
    # The copy drafter's bans are integers, and never on the device.
    reads = [each for each in reads if each.is_floating_point() or kind != "copy"]
    assert len(reads) == sum(each.passes for each in results)
    assert len(traced) == recorded


class Counted(Tracer):
    """Replays by calling, and knows which of its graphs are alive."""

    def __init__(self):
        self.alive, self.recorded = weakref.WeakSet(), 0

    def record(self, function):
        # A dropped graph takes the cuBLAS workspace with it, so none may outlive another.
        assert len(self.alive) == self.recorded

        def replay():
            assert len(self.alive) == self.recorded
            return function()

        self.alive.add(replay)
        self.recorded += 1
        return replay

    def start_afresh(self):
        assert not self.alive
        self.recorded = 0


@pytest.fixture
def recorders(monkeypatch):
    made = []
    monkeypatch.setattr(recording, "recorder_for", lambda _: made.append(Counted()) or made[-1])
    return made


def test_batches_that_shrink_use_the_same_graphs(load, recorders):
    generator = load(VERIFIER, DRAFTER)
    for _ in range(2):  # until the cache has stopped growing
        generator.generate(CAPTIONS[:8], block_size=3, batch_size=8)
    counts = []
    for size in (8, 7, 6, 5, 3, 1) * 3:
        generator.generate(CAPTIONS[:size], block_size=3, batch_size=size)
        counts.append(recorders[0].recorded)
    assert counts == sorted(counts)
    assert counts[11] == counts[-1] < 16


@pytest.mark.parametrize("most", [3, 256])
def test_an_engine_has_one_stream_and_drops_its_graphs_together(
    most, load, recorders, tiny, monkeypatch
):
    monkeypatch.setattr(recording, "_MOST_GRAPHS", most)
    generator, options = load(tiny("t5"), tiny("t5")), {"batch_tokens": 512, "max_new_tokens": 3}
    # The long source takes a new step with a new cache.
    first, _, again = (
        generator.generate(texts, max_source_tokens=512, **options)
        for texts in (SENTENCES[:5], [ARTICLE], SENTENCES[:5])
    )
    assert [each.token_ids for each in again] == [each.token_ids for each in first]
    [recorder] = recorders
    assert 0 < len(recorder.alive) == recorder.recorded <= most


def test_engines_share_no_stream_of_pytorchs_pool(monkeypatch):
    pool = itertools.cycle(range(32))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(pool))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(cuda, "_recorders", weakref.WeakSet())
    kept = [cuda.CudaRecorder("cuda")]
    assert all(cuda.CudaRecorder("cuda").stream != kept[0].stream for _ in range(70))
    kept += [cuda.CudaRecorder("cuda") for _ in range(31)]
    with pytest.raises(RuntimeError, match="all 32 streams"):
        cuda.CudaRecorder("cuda")


def test_tune_times_the_step_that_decodes(load, command, monkeypatch):
    def with_known_times(*arguments, run=TorchStep.run):
        return run(*arguments)._replace(draft_seconds=1.0, verify_seconds=4.0)

    monkeypatch.setenv("SPECDEC_STATIC", "1")
    monkeypatch.setattr(TorchStep, "run", with_known_times)
    flags = ["--drafter", DRAFTER, "--block-size", 2, "--timed-lines", 2, "--device", "cpu"]
    code, out, err = command("tune", VERIFIER, "-i", DATA / "captions.en", *flags)
    assert code == 0, err
    assert out.count("4000.0") == 3
    assert " 0.250 |" in out


@pytest.mark.parametrize("fault", ["replay", "recording"])
def test_a_faulty_graph_is_given_up_with_a_warning(
    fault, load, tiny, reference, monkeypatch, caplog
):
    class Faulty(Tracer):
        def record(self, function):
            if fault == "recording":
                raise RuntimeError("operation not permitted when stream is capturing")
            return lambda: function() + 1

    monkeypatch.setattr(recording, "recorder_for", lambda device: Faulty())
    [result] = load(tiny("bart")).generate(SENTENCES[:1], max_new_tokens=9)
    assert_greedy(result, reference("bart").greedy(SENTENCES[0], max_new_tokens=9))
    [warning] = caplog.messages
    assert "without CUDA graphs" in warning


def test_t5s_feed_forward_outputs_stay_in_float32(load, tiny, tmp_path):
    folder = shutil.copytree(tiny("t5"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    huge = {name: w * 1e5 for name, w in weights.items() if name.endswith("wo.weight")}
    save_file(weights | huge, folder / "model.safetensors")
    full, half = (
        load(folder, dtype=d).generate(SENTENCES, max_new_tokens=1) for d in ("float32", "float16")
    )
    for one, other in zip(full, half, strict=True):
        assert other.log_probs == pytest.approx(one.log_probs, abs=0.1)


def test_a_gpu_does_without_cudnns_attention(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    torch.backends.cuda.enable_cudnn_sdp(True)
    backend.Backend.choose("cpu")
    assert torch.backends.cuda.cudnn_sdp_enabled()
    backend.Backend.choose("cuda")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


TOKENS = st.integers(0, 5)


@given(
    st.lists(st.lists(TOKENS, min_size=1, max_size=7), min_size=1, max_size=3),
    st.builds(
        LogitRules,
        start_token=st.just(0),
        eos_tokens=st.just((2,)),
        max_new_tokens=st.integers(5, 9),
        min_new_tokens=st.integers(0, 4),
        forced_first_token=st.none() | TOKENS,
        forced_last_token=st.none() | TOKENS,
        no_repeat_ngram_size=st.sampled_from([0, 1, 2, 3, 20]),
        repetition_penalty=st.sampled_from([1.0, 0.5, 2.0]),
        bad_words_ids=st.lists(st.lists(TOKENS, min_size=1, max_size=3).map(tuple), max_size=3).map(
            tuple
        ),
        suppress_tokens=st.lists(TOKENS, max_size=2).map(tuple),
        begin_suppress_tokens=st.lists(TOKENS, max_size=2).map(tuple),
        penalties=st.just(((3, 0.5),)),
    ),
)
def test_the_rules_are_those_of_transformers(histories, rules):
    logits = torch.randn(len(histories), 6, generator=torch.Generator().manual_seed(0))
    rows = [replace(rules, forced_prefix=(4,) * index) for index in range(len(histories))]
    scores = ruled_scores(logits, zip(rows, histories, strict=True))
    for own, row, history, found in zip(rows, logits, histories, scores, strict=True):
        given, expected = torch.tensor([history]), row[None].clone()
        expected = hf.RepetitionPenaltyLogitsProcessor(own.repetition_penalty)(given, expected)
        expected[0, 3] -= 0.5
        first_free = 1 + (own.forced_first_token is not None)
        for is_used, processor, *settings in [
            (own.no_repeat_ngram_size, hf.NoRepeatNGramLogitsProcessor, own.no_repeat_ngram_size),
            (own.min_new_tokens, hf.MinNewTokensLengthLogitsProcessor, 1, own.min_new_tokens, 2),
            (own.suppress_tokens, hf.SuppressTokensLogitsProcessor, own.suppress_tokens),
            (
                own.begin_suppress_tokens,
                hf.SuppressTokensAtBeginLogitsProcessor,
                own.begin_suppress_tokens,
                first_free,
            ),
        ]:
            expected = processor(*settings)(given, expected) if is_used else expected
        for *stem, last in own.bad_words_ids:
            if history[len(history) - len(stem) :] == stem:
                expected[0, last] = -torch.inf
        if (forced := own.forced(history)) is None:
            assert set(own.banned(history)) == {t for t in range(6) if expected[0, t].isinf()}
        else:
            expected = torch.where(torch.arange(6) == forced, 0.0, -torch.inf)[None]
        torch.testing.assert_close(found, expected[0])


def test_switching_between_ways_of_decoding_records_nothing_again(load):
    generator, counts = load(VERIFIER, "none"), []
    for options in [{}, {"beam": 2}, {"sample": True, "seed": 1}] * 3:
        generator.generate(CAPTIONS[:2], max_new_tokens=4, **options)
        counts.append(generator.graphs_recorded)
    assert 0 < counts[0] < counts[5] == counts[-1]
