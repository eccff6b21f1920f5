"""The GPU's code on a simulated GPU: no mixed devices, and no wait or transfer inside a graph."""

from argparse import Namespace
from dataclasses import replace

import pytest
import torch
from attached_tools import Untrained
from document_tools import T5
from fairseq_tools import CAPTIONS, DRAFTER, VERIFIER
from scripted import Scripted
from simulated_gpu import simulated_gpu
from tiny import DATA, SENTENCES

import specdec
from specdec.decoding.acceptance import Strict
from specdec.decoding.request import Request, Settings
from specdec.drafters.blockwise import BlockwiseConfig, BlockwiseHeads, BlockwiseRecord
from specdec.drafters.independent.checkpoint import SpecDrafterCheckpoint
from specdec.drafters.independent.drafter import decode_alone
from specdec.drafters.ngram import Ngrams, serialized
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.fairseq.stored import BLOCKWISE_SETTING, PREFIX, StoredModel
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import open_verifier
from specdec.model.backend import Backend
from specdec.model.recording import Graphs
from specdec.options import BeamSettings

# Of unlike lengths, and one more than a batch, so that rows are padded and a slot is used again.
TEXTS = [CAPTIONS[0], "A dog.", CAPTIONS[1]]
SHORT = {"max_new_tokens": 7, "batch_size": 2}
RULES = {
    "min_new_tokens": 5,
    "no_repeat_ngram_size": 2,
    "repetition_penalty": 1.2,
    "bad_words_ids": [[5, 6], [7]],
    "suppress_tokens": [8],
    "begin_suppress_tokens": [9],
}
SAMPLING = {"sample": True, "seed": 1, "top_k": 20, "top_p": 0.9, "temperature": 0.8}
# No draft changes the output of these.
LOSSLESS = [{}, RULES | {"target_prefix": ["the a", None, "a"]}, RULES | {"beam": 2}]
LOSSY = [{"beta": 3, "tau": 2.0}, SAMPLING | RULES, SAMPLING | {"lenience": 0.5}]
DRAFTERS = [
    "none",
    "copy",
    "auto",
    "attached",
    "independent",
    "model",
    "ngrams",
    "blockwise",
    "own",
    "own_on_gpu",
]


class OwnOnGpu:
    """Under sampling, it draws a token and states the distribution."""

    def __init__(self, vocab_size):
        self.vocab_size = vocab_size

    def start(self, state, rows):
        return rows[0].states.device

    def draft(self, device, rows):
        scores = torch.zeros(self.vocab_size, device=device)
        drawn = [row.sampler.sample(scores, row.tokens) for row in rows if row.sampler]
        tokens = [[token] for token, _ in drawn] or [[10, 11]] * len(rows)
        stated = [[distribution] for _, distribution in drawn]
        return specdec.Draft.from_lists(tokens, probabilities=stated, device=device)


def drafter_for(verifier, kind, path):
    checkpoint = open_verifier(verifier)
    config = checkpoint.config
    if kind == "attached":
        return Untrained(verifier).save(path)
    if kind == "ngrams":
        target = checkpoint.dictionaries()[1]
        ngrams = Ngrams.count([[10, 11, 12], [10, 12]], 2, len(target))
        path.write_bytes(serialized(ngrams, digest([target])))
        return path
    if kind == "blockwise":
        heads = BlockwiseHeads(BlockwiseConfig(config.width, 8, 3))
        record = BlockwiseRecord(heads.config, VerifierIdentity.of(checkpoint))
        settings = Namespace(**{BLOCKWISE_SETTING: record.to_json()})
        torch.save({"args": settings, "model": heads.state_dict(prefix=PREFIX)}, path)
        return path
    return {
        "independent": DRAFTER,
        "model": verifier,
        "own": Scripted(lambda source, output, limit: source[:limit]),
        "own_on_gpu": OwnOnGpu(config.decoder.vocab_size),
    }.get(kind, kind)


def tokens(generator, **options):
    return [result.token_ids for result in generator.generate(TEXTS, **SHORT | options)]


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "unpadded"])
@pytest.mark.parametrize("kind", DRAFTERS)
def test_every_drafter_and_way_of_decoding(kind, graphs, tiny, tmp_path, monkeypatch, caplog):
    verifier = VERIFIER if kind == "independent" else tiny("t5", num_layers=1, num_decoder_layers=1)
    drafter = drafter_for(verifier, kind, tmp_path / "drafter")
    on_cpu = specdec.load(verifier, drafter="none", device="cpu")
    expected = [tokens(on_cpu, **options) for options in LOSSLESS]
    drafts = {} if kind == "none" else {"block_size": 3}
    if not graphs:
        monkeypatch.setenv("SPECDEC_STATIC", "0")

    with simulated_gpu() as gpu:
        generator = specdec.load(verifier, drafter=drafter)
        assert generator._engine.model.device.type == "cuda"
        assert tokens(generator) == expected[0]
        assert [tokens(generator, **options | drafts) for options in LOSSLESS] == expected
        for options in LOSSY if drafts else [SAMPLING | RULES]:
            assert all(tokens(generator, **options | drafts))
        if kind == "auto":
            assert tokens(generator, hint=[SENTENCES[0], None, "A"], **drafts) == expected[0]
    assert bool(gpu.replays) == graphs
    assert "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bart", "bfloat16"),
        ("t5-gated", "float16"),
        ("umt5", "float32"),
        ("marian-separate", "float32"),
        ("m2m100", "float16"),
        ("fsmt", "float32"),
    ],
)
def test_each_family_decodes_streams_and_rescores(name, dtype, tiny, tmp_path):
    drafter = Untrained(tiny(name)).save(tmp_path)
    expected = specdec.load(tiny(name), device="cpu").rescore(TEXTS, TEXTS[::-1])
    with simulated_gpu() as gpu:
        generator = specdec.load(tiny(name), drafter=drafter, dtype=dtype)
        [result] = generator.generate(TEXTS[:1], block_size=3, **SHORT)
        assert "".join(generator.stream(TEXTS[0], block_size=3, **SHORT)) == result.text
        assert all(tokens(generator, beam=2, block_size=3))
        scored = generator.rescore(TEXTS, TEXTS[::-1])
    assert gpu.replays
    for ours, each in zip(scored, expected, strict=True):
        assert ours.log_probs == pytest.approx(each.log_probs, abs=1e-3 if "32" in dtype else 1)


@pytest.mark.parametrize("kind", ["auto", "attached", "independent"])
def test_a_trace(kind, command, tmp_path):
    (text := tmp_path / "in").write_text(TEXTS[0])
    flags = ["generate", VERIFIER, "-i", text, "--max-new-tokens", 7, "--block-size", 3, "--trace"]
    flags += ["--drafter", drafter_for(VERIFIER, kind, tmp_path / "drafter")]
    _, expected, _ = command(*flags)
    with simulated_gpu():
        code, out, err = command(*flags)
    assert (code, out) == (0, expected), err
    assert "{+" in err


@pytest.mark.parametrize("beams", [None, BeamSettings(2)], ids=["greedy", "beams"])
def test_distillation_gets_the_verifiers_states(beams, tiny):
    def states():
        generator = specdec.load(tiny("bart"))
        rules = replace(generator.checkpoint.rules, min_new_tokens=0, max_new_tokens=5)
        settings = Settings(Strict(), beams=beams, block_size=3, keeps_states=True)
        [request] = generator._engine.complete([Request([5, 6, 7], rules, settings)])
        return request.outputs[0].states.cpu()

    expected = states()
    with simulated_gpu():
        found = states()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_the_independent_drafter_decodes_without_a_verifier():
    def output():
        model = SpecDrafterCheckpoint(StoredModel.read(DRAFTER)).load_model(Backend.choose())
        rules = replace(open_verifier(VERIFIER).rules, max_new_tokens=7)
        request = Request([10, 11, 12, 2], rules, Settings(Strict()))
        decode_alone(model, [request], block_size=3)
        return request.outputs[0].tokens

    expected = output()
    with simulated_gpu():
        assert output() == expected


def test_t5_small_translates_with_the_defaults():
    with simulated_gpu() as gpu:
        generator = specdec.load(T5)
        translated = generator.translate("The house is wonderful.", target_lang="de")
    assert translated.text == "Das Haus ist wunderbar."
    assert "t5-small.en-de" in generator._engine.drafters_used()
    assert gpu.replays


def test_tune(command):
    flags = ["--drafter", DRAFTER, "--block-size", 2, "--timed-lines", 1, "--max-new-tokens", 4]
    with simulated_gpu():
        code, out, err = command("tune", VERIFIER, "-i", DATA / "captions.en", *flags)
    assert code == 0, err
    assert "a simulated GPU" in out


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: x + torch.arange(3), "mixed devices"),
        (lambda x: torch.ones(3)[x.long()], "mixed devices"),
        (lambda x: torch.cat([x, torch.ones(3)]), "mixed devices"),
        (lambda x: x + len(x.numpy()), "NumPy"),
        (lambda x: x + x.sum().item(), "a wait"),
        (lambda x: x + x.tolist()[0], "a wait"),
        (lambda x: x if x.any() else -x, "a wait"),
        (lambda x: x[x > 0], "a wait"),
        (lambda x: x[x.argmax()], "a wait"),
        (lambda x: x.unique(), "a wait"),
        (lambda x: x[[0, 1]], "a transfer"),
        (lambda x: x + torch.ones(3).to(x), "a transfer"),
        (lambda x: x + torch.tensor([1, 2, 3], device=x.device), "a transfer"),
        (lambda x: x.cpu(), "a transfer"),
    ],
)
def test_the_simulation_finds_each_kind_of_fault(function, fault):
    def as_a_graph(x):
        return [function(x)]

    with pytest.raises(AssertionError, match=fault), simulated_gpu():
        Graphs(torch.device("cuda")).run("test", as_a_graph, torch.ones(3, device="cuda"))
