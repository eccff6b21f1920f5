"""An independent drafter that starts from a trained model, and one with causal masks."""

import pytest
import torch
from fairseq_tools import CAPTIONS, PLUGIN, TINY, VERIFIER, random_model, train
from hypothesis import given
from hypothesis import strategies as st
from tiny import SENTENCES

import specdec
from specdec import SpecDecError
from specdec.cli.main import main
from specdec.drafters.independent.checkpoint import SpecDrafterCheckpoint
from specdec.drafters.independent.training import draw_blocks
from specdec.loaders.fairseq.stored import StoredModel

UNTRAINED = [*PLUGIN, "--max-update", 1, "--lr", 0, "--disable-validation"]
CAUSAL = ["--arch", "spec_drafter_causal", "--criterion", "all_prefixes", "--init-decoder"]
LENGTH = {"max_new_tokens": 9, "min_new_tokens": 0, "no_repeat_ngram_size": 0}


def distilled(model, folder):
    (texts := folder / "texts").write_text("\n".join(SENTENCES[:4]))
    flags = ["-i", texts, "--valid", texts, "--max-new-tokens", 9, "-o", folder / "data"]
    assert main(["distill", *map(str, [model, *flags])]) == 0
    return folder / "data"


def checkpoint(folder):
    return SpecDrafterCheckpoint(StoredModel.read(folder / "checkpoint_last.pt"))


def trainable(folder):
    return checkpoint(folder)._load_as_trained(torch.device("cpu"))


@pytest.fixture(scope="module", params=["t5", "umt5", "bart"])
def copied(request, tiny, tmp_path_factory):
    """A tiny Hugging Face model, and the folder of a causal drafter with all of its layers."""
    model, folder = tiny(request.param), tmp_path_factory.mktemp("copied")
    config = specdec.load(model, drafter="none").checkpoint.config
    flags = ["--encoder-layers", config.encoder.layers, "--decoder-layers", config.decoder.layers]
    flags += ["--max-source-positions", 64, "--max-target-positions", 64, "--block-size", 4]
    flags += ["--init-encoder-from", model]
    train(distilled(model, folder), folder, *UNTRAINED, *CAUSAL, *flags)
    return model, folder


def test_the_first_mask_of_a_copy_gives_the_models_own_log_probs(copied):
    model, folder = copied
    generator, drafter = specdec.load(model, drafter="none", device="cpu"), trainable(folder)
    [finished] = generator.submit(SENTENCES[:1], LENGTH).in_order()
    source, output = finished.source.tokens, finished.outputs[0]
    tokens = torch.tensor(output.tokens)
    sources = drafter.encode(torch.tensor(source), [len(source)])
    states = drafter.decode(sources, tokens, tokens < 0, [len(tokens)])
    log_probs = drafter.logits(states).log_softmax(dim=1).gather(1, tokens[:, None])
    assert log_probs.flatten().tolist() == pytest.approx(output.log_probs, abs=1e-3)


def test_each_backend_drafts_what_the_trained_network_does(copied, either_kernels):
    model, folder = copied
    generator = specdec.load(model, drafter=folder / "checkpoint_last.pt", device="cpu")
    drafter, drafts = trainable(folder), []

    def note(guesses):
        drafts.append((guesses.tokens.tolist(), guesses.path_probs.tolist()))
        return guesses.tokens < 0

    options = LENGTH | {"block_size": 4, "acceptance": note}
    [finished] = generator.submit(SENTENCES[1:2], options).in_order()
    source, output = finished.source.tokens, finished.outputs[0].tokens
    sources = drafter.encode(torch.tensor(source), [len(source)])
    assert len(drafts) > 3
    for known, (tokens, path_probs) in enumerate(drafts):
        inputs = torch.tensor(output[:known] + [-1] * 4)
        states = drafter.decode(sources, inputs, inputs < 0, [len(inputs)])
        best = drafter.logits(states[known:][: len(tokens)]).softmax(dim=1).max(dim=1)
        assert tokens == best.indices.tolist()
        assert path_probs == pytest.approx(best.values.cumprod(0).tolist(), rel=1e-2)


def test_blocks_that_share_a_pass_have_the_states_of_decoding(copied):
    drafter, lengths = trainable(copied[1]), torch.tensor([7, 3])
    torch.manual_seed(0)
    targets, sources = torch.randint(20, (2, 7)), drafter.encode(torch.arange(4, 13), [4, 5])
    anchors, depths, is_real = draw_blocks(lengths, 4, 0.8)
    shared = drafter.decode_blocks(sources, targets, anchors, depths).unflatten(0, depths.shape)
    for row, mask in is_real.nonzero().tolist():
        known = int(anchors[row, mask])
        inputs = torch.cat([targets[row, :known], torch.full([4], -1)])
        alone = drafter.decode(sources.select([row]), inputs, inputs < 0, [len(inputs)])
        expected = alone[known + depths[row, mask]]
        torch.testing.assert_close(shared[row, mask], expected, atol=1e-3, rtol=1e-3)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.sampled_from([0.1, 0.6, 1.0]))
def test_every_prefix_gets_a_block_without_gaps(lengths, decay):
    anchors, depths, is_real = draw_blocks(torch.tensor(lengths), 5, decay)
    for length, *row in zip(lengths, anchors.tolist(), depths.tolist(), is_real, strict=True):
        masks = [(anchor, depth) for anchor, depth, real in zip(*row, strict=True) if real]
        assert len(set(masks)) == len(masks)
        assert {anchor for anchor, depth in masks if not depth} == set(range(length))
        assert all((anchor, depth - 1) in masks for anchor, depth in masks if depth)
        assert all(anchor + depth < length for anchor, depth in masks)


def test_each_depth_is_drawn_by_its_share():
    torch.manual_seed(0)
    depths = draw_blocks(torch.full([50], 200), 4, 0.5)[1]
    shares = depths.flatten().bincount() / 10_000
    assert shares.tolist() == pytest.approx([1, 0.5, 0.25, 0.125], abs=0.02)


def test_a_causal_drafter_learns_behind_a_frozen_encoder(tiny, tmp_path):
    flags = [
        "--max-epoch",
        40,
        "--save-interval",
        40,
        "--validate-interval",
        40,
        "--lr",
        0.02,
        "--place-decay",
        1,
    ]
    flags += ["--init-encoder-from", tiny("t5"), "--freeze-encoder", "--block-size", 4]
    data = distilled(tiny("t5"), tmp_path)
    [figures] = train(data, tmp_path, *PLUGIN, *CAUSAL, *flags)
    generator = specdec.load(tiny("t5"), drafter=tmp_path / "checkpoint_last.pt")
    results = generator.generate(SENTENCES[:4], block_size=4, max_new_tokens=9)
    per_pass = sum(len(r.token_ids) for r in results) / sum(r.passes for r in results)
    assert per_pass == pytest.approx(float(figures["valid_tokens_per_pass"]), abs=1e-3)
    assert per_pass > 2.5
    name = "encoder.layers.0.feed_forward.up.weight"
    trained = trainable(tmp_path).get_parameter(name)
    assert trained.equal(generator.checkpoint.weights()(name, trained.shape))


def test_the_papers_drafter_starts_from_a_hugging_face_model(tiny, tmp_path):
    flags = ["--arch", "spec_drafter_12_2", "--criterion", "glancing", "--init-decoder"]
    data = distilled(tiny("t5"), tmp_path)
    train(data, tmp_path, *UNTRAINED, *flags, "--init-encoder-from", tiny("t5"))
    config = checkpoint(tmp_path).config
    assert (config.copies_source, config.model.norm, config.model.encoder.layers) == (1, "rms", 12)
    generator = specdec.load(tiny("t5"), drafter=tmp_path / "checkpoint_last.pt")
    expected = generator.with_drafter("none").generate(SENTENCES[:2], **LENGTH)
    drafted = generator.generate(SENTENCES[:2], block_size=3, **LENGTH)
    assert [each.token_ids for each in drafted] == [each.token_ids for each in expected]
    with pytest.raises(SpecDecError, match="another vocabulary than the data"):
        train(data, tmp_path / "other", *UNTRAINED, *flags, "--init-encoder-from", tiny("bart"))


def test_the_published_design_takes_the_norms_of_its_start(captions_bin, tmp_path):
    flags = [*UNTRAINED, "--arch", "spec_drafter_6_6", "--criterion", "glancing"]
    train(captions_bin, tmp_path, *flags, "--init-encoder-from", VERIFIER)
    model = checkpoint(tmp_path).config.model
    assert (model.encoder.pre_norm, model.decoder.pre_norm, model.activation) == (1, 1, "relu")
    assert model.embedding_scale == 128**0.5
    assert specdec.load(VERIFIER, drafter=tmp_path / "checkpoint_last.pt").generate(CAPTIONS[:1])

    flags += ["--encoder-embed-dim", 128, "--reset-optimizer", "--restore-file", VERIFIER]
    with pytest.raises(SpecDecError, match="pre-norm layers: pass --encoder-normalize-before"):
        train(captions_bin, tmp_path / "restored", *flags)


def test_post_norm_weights_are_refused_for_pre_norm_layers(captions_bin, tmp_path):
    verifier = random_model(captions_bin, tmp_path / "verifier", "--arch", "transformer")
    flags = [*UNTRAINED, *CAUSAL, "--init-encoder-from", verifier, "--decoder-normalize-before"]
    with pytest.raises(SpecDecError, match="post-norm layers: leave out --decoder-normalize"):
        train(captions_bin, tmp_path, *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch spec_drafter_small --criterion all_prefixes", "needs --causal-masks"),
        ("--arch spec_drafter_6_6 --criterion glancing --causal-masks", "cannot be soft copies"),
        (
            "--arch spec_drafter_causal --criterion all_prefixes --place-decay 0",
            "place-decay must be",
        ),
    ],
)
def test_causal_mistakes(flags, message, captions_bin, tmp_path):
    with pytest.raises(SpecDecError, match=message):
        train(captions_bin, tmp_path, *UNTRAINED, *TINY, *flags.split())
