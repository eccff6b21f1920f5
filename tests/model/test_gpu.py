"""Decoding on CUDA, with kernels and graphs. These need no download and no fairseq.

Without a GPU they skip, unless `SPECDEC_SIMULATE_GPU=1` rehearses them. Triton compiles a kernel
for each width and precision, so most of them share the pair that ships.
"""

import gc
import warnings
from itertools import product

import pytest
import torch
from attached_tools import Untrained
from gpu_tools import CAPTIONS, DEVICE, DRAFTER, VERIFIER
from reference import assert_greedy, assert_same_beams
from tiny import SENTENCES

import specdec
from specdec.decoding.beam import BeamStep
from specdec.decoding.torch_step import TorchStep
from specdec.kernels.fusion import simulates_gpu
from specdec.options import FLOATS

pytestmark = [
    pytest.mark.skipif(DEVICE.type != "cuda" and not simulates_gpu(), reason="needs a GPU"),
    pytest.mark.usefixtures("nothing_given_up"),
]
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="only CUDA has waits and streams")

KINDS = ["none", "copy", "model", "attached", "independent"]
WAYS = {"greedy": {}, "sampling": {"sample": True, "seed": 1, "top_p": 0.9}, "beams": {"beam": 4}}
RULES = {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2}
# A simulation has no races.
REPEATS = 20 if DEVICE.type == "cuda" else 1


@pytest.fixture(scope="module")
def with_drafter(tmp_path_factory):
    """The verifier that ships, on the GPU, with a drafter of this kind."""
    attached = Untrained(VERIFIER).save(tmp_path_factory.mktemp("attached"))
    drafters = {"model": VERIFIER, "attached": attached, "independent": DRAFTER}
    return lambda kind, dtype="float32": specdec.load(
        VERIFIER, drafter=drafters.get(kind, kind), dtype=dtype, device=DEVICE
    )


def on_cpu(model, drafter="none"):
    with pytest.MonkeyPatch.context() as loading:
        loading.delenv("SPECDEC_SIMULATE_GPU", raising=False)
        return specdec.load(model, drafter=drafter, device="cpu")


def drafts(kind):
    return {} if kind == "none" else {"block_size": 3}


def token_ids(results):
    return [each.token_ids for each in results]


def replayed(generator, texts, **options):
    """The results of the first decode that checks and records nothing."""
    for _ in range(5):
        recorded, results = generator.graphs_recorded, generator.generate(texts, **options)
        if generator.graphs_recorded == recorded:
            assert recorded
            return results
    pytest.fail("the same decode keeps recording graphs")


@pytest.mark.parametrize("name", ["bart", "t5-gated", "m2m100"])
def test_float32_is_greedy(name, tiny, reference, tmp_path):
    expected = [reference(name).greedy(text, max_new_tokens=24) for text in SENTENCES]
    for drafter in ("none", "copy", tiny(name, seed=1), Untrained(tiny(name)).save(tmp_path)):
        generator = specdec.load(tiny(name), drafter=drafter, device=DEVICE)
        results = generator.generate(SENTENCES, max_new_tokens=24, batch_size=5)
        for result, each in zip(results, expected, strict=True):
            assert_greedy(result, each)


@pytest.mark.parametrize("way", ["greedy", "beams"])
@pytest.mark.parametrize("kind", KINDS)
def test_strict_output_is_the_cpus_plain_output(kind, way, with_drafter):
    generator, expected = with_drafter(kind), on_cpu(VERIFIER).generate(CAPTIONS, **WAYS[way])
    # Without a block size, the draft's length adapts.
    for options in ({"batch_size": 1, **drafts(kind)}, {"batch_size": 4}):
        found = generator.generate(CAPTIONS, **WAYS[way], **options)
        assert token_ids(found) == token_ids(expected)
        for ours, each in zip(found, expected, strict=True):
            assert ours.log_probs == pytest.approx(each.log_probs, abs=2e-3)
        if kind in ("model", "independent") and way == "greedy" and "block_size" in options:
            assert sum(map(len, token_ids(found))) > 2 * sum(each.passes for each in found)


def test_a_seed_gives_the_samples_that_it_gives_on_a_cpu(tiny):
    options = {"sample": True, "seed": 1, "top_p": 0.9, "lenience": 0.8, "max_new_tokens": 12}
    for drafter in ("copy", tiny("bart", seed=1)):
        on_gpu = specdec.load(tiny("bart"), drafter=drafter, device=DEVICE)
        expected = on_cpu(tiny("bart"), drafter).generate(SENTENCES, **options)
        assert token_ids(on_gpu.generate(SENTENCES, **options)) == token_ids(expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_close(dtype, tiny, reference):
    generator = specdec.load(tiny("bart"), dtype=dtype, device=DEVICE)
    for text, result in zip(
        SENTENCES, generator.generate(SENTENCES, max_new_tokens=2), strict=True
    ):
        expected = reference("bart").greedy(text, max_new_tokens=2)
        assert result.log_probs[0] == pytest.approx(expected.log_probs[0], abs=0.5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["copy", "attached", "independent"])
def test_a_decode_repeats_to_the_bit(kind, way, with_drafter):
    """A race would show as another token, score or number of passes. A source has several tiles."""
    generator, texts = with_drafter(kind), [*CAPTIONS, " ".join(CAPTIONS[:8])]
    options = {"block_size": 7, "max_new_tokens": 24, **RULES, **WAYS[way]}
    first = replayed(generator, texts, **options)
    for _ in range(REPEATS):
        assert generator.generate(texts, **options) == first


@needs_cuda
@pytest.mark.parametrize(
    ("kind", "way", "dtype"),
    [
        *product(KINDS, ["greedy"], FLOATS),
        # Here a smaller model waits for each token that it drafts.
        *product([kind for kind in KINDS if kind != "model"], ["sampling", "beams"], ["float32"]),
    ],
)
def test_graphs_are_used_and_a_pass_waits_once(kind, way, dtype, with_drafter, monkeypatch):
    generator, options = with_drafter(kind, dtype), {"batch_size": 4, **drafts(kind), **WAYS[way]}
    first = replayed(generator, SENTENCES, **options)
    step = BeamStep if way == "beams" else TorchStep
    waits, run = [], step.run

    def watched(*arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                report = run(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        count = sum("called a synchronizing" in str(each.message) for each in caught)
        waits.append(count / report.passes)
        return report

    monkeypatch.setattr(step, "run", watched)
    assert generator.generate(SENTENCES, **options) == first
    # Beam search needs the device's draft on the host.
    fetches_drafts = way == "beams" and kind in ("attached", "independent")
    assert 1 <= min(waits) <= max(waits) == 1 + fetches_drafts


@needs_cuda
def test_graphs_outlive_those_of_many_other_engines(with_drafter):
    """More engines than PyTorch has streams."""
    first = with_drafter("independent")
    expected = replayed(first, SENTENCES, block_size=3)
    for _ in range(40):
        replayed(first.with_drafter(first.drafter), CAPTIONS[:1], block_size=3)
    gc.collect()
    torch.cuda.empty_cache()
    assert first.generate(SENTENCES, block_size=3) == expected


def test_beam_search(tiny, reference):
    generator = specdec.load(tiny("bart"), device=DEVICE)
    for text in SENTENCES[:4]:
        results = generator.generate([text], beam=3, nbest=3, max_new_tokens=16)
        assert_same_beams(results, reference("bart").beams(text, 3, max_new_tokens=16))
