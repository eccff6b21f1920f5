"""The independent Spec-Drafter: the authors' format, block masking, glancing and drafting."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fairseq_tools import (
    BIDIRECTIONAL,
    CAPTIONS,
    DRAFTER,
    PLUGIN,
    ROOT,
    TINY,
    VERIFIER,
    assert_same,
    binarize,
    generate,
    random_model,
    train,
)
from hypothesis import given
from hypothesis import strategies as st

import specdec
from specdec.drafters.independent.checkpoint import SpecDrafterCheckpoint
from specdec.drafters.independent.model import SpecDrafter
from specdec.drafters.independent.training import (
    GlancingSchedule,
    count_passes,
    glancing_loss,
    mask_blocks,
    random_prefix_lengths,
)
from specdec.engine.adaptive import AdaptiveLength, Selection
from specdec.loaders.fairseq.stored import StoredModel
from specdec.model.backend import Backend

# Tiny random weights, and the logits that the SpecDec authors' model gives with them.
AUTHORS = json.loads((Path(__file__).parents[1] / "data" / "block-drafter.json").read_text())


def load(path):
    return SpecDrafterCheckpoint(StoredModel.read(path)).load_model(Backend.choose("cpu"))


def flat(rows):
    return torch.tensor([value for row in rows for value in row])


def encode(model, sources):
    return model.encode(flat(sources), [len(source) for source in sources])


def assert_gives_the_authors_logits(model):
    cases = AUTHORS["cases"]
    inputs = [case["accepted"] + [-1] * case["block_size"] for case in cases]
    together = encode(model, [case["source"] for case in cases])
    for sources, rows in [(together, range(len(cases))), (together.select([1]), [1])]:
        tokens, lengths = flat(inputs[row] for row in rows), [len(inputs[row]) for row in rows]
        states = model.decode(sources, tokens, tokens < 0, lengths)
        expected = flat(cases[row]["logits"] for row in rows)
        torch.testing.assert_close(model.output(states[tokens < 0]), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def authors_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("authors") / "block.pt"
    content = {
        "cfg": {"model": Namespace(**AUTHORS["settings"])},
        "model": {key: torch.tensor(value) for key, value in AUTHORS["weights"].items()},
        "optimizer_history": [{"criterion_name": "", "lr_scheduler_state": {}}],
        "extra_state": {},
    }
    torch.save(content, path)
    return path


@pytest.fixture(scope="module", params=[DRAFTER, BIDIRECTIONAL], ids=["causal", "bidirectional"])
def shipped(request):
    return load(request.param)


@pytest.fixture(scope="module")
def twenty_tokens(tmp_path_factory):
    """A data-bin with a dictionary of the size of the authors' tiny model."""
    lines = ["a b c d e f", "g h i j k l m", "n o p a", "c"]
    folder = tmp_path_factory.mktemp("twenty")
    return binarize(folder, {"x": lines, "y": lines}, "--joined-dictionary", "--padding-factor", 1)


def test_the_authors_format_gives_their_logits(authors_file):
    assert_gives_the_authors_logits(load(authors_file))


def test_the_authors_format_drafts_up_to_its_last_position(authors_file, twenty_tokens, tmp_path):
    verifier = random_model(twenty_tokens, tmp_path, "--arch", "transformer")
    long = ["--min-len", 30, "--max-len-b", 30]  # the drafter has 24 positions
    ours = generate(twenty_tokens, verifier, *long, *PLUGIN, "--drafter", authors_file)
    assert_same(ours, generate(twenty_tokens, verifier, *long))


def test_the_authors_flags_go_on_from_their_checkpoint(authors_file, twenty_tokens, tmp_path):
    flags = """--arch block --noise block_mask --share-all-embeddings --criterion glat_loss
        --label-smoothing 0.1 --task translation_lev_modified --src-embedding-copy --block-size 5
        --total-up 9 --start-p 0.5 --minus-p 0.2 --decoder-learned-pos --encoder-learned-pos
        --apply-bert-init --activation-fn gelu --max-source-positions 24 --max-target-positions 24
        --reset-optimizer --reset-meters --reset-lr-scheduler --reset-dataloader
        --max-update 1 --lr 0 --stop-min-lr -1"""
    train(
        twenty_tokens, tmp_path, *PLUGIN[:2], *flags.split(), *TINY, "--restore-file", authors_file
    )
    model = load(tmp_path / "checkpoint_last.pt")
    assert model.config.block_size == 5
    assert_gives_the_authors_logits(model)


RESET = ["--reset-optimizer", "--reset-meters", "--reset-lr-scheduler", "--reset-dataloader"]
UNCHANGED = [
    *PLUGIN,
    *["--criterion", "glancing", "--max-update", "1", "--lr", "0", "--stop-min-lr", "-1"],
]


def sizes(path):
    model = load(path).config.model
    stacks = (model.encoder, model.decoder)
    return [(stack.feed_forward_width, stack.heads) for stack in stacks], model.activation


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--arch block", [(512, 2), (512, 2)]),
        ("--arch block --encoder-attention-heads 4", [(512, 4), (512, 2)]),
        ("--arch block_base", [(2048, 8), (2048, 8)]),
        ("--arch block_6e6d512 --encoder-ffn-embed-dim 32", [(32, 8), (32, 8)]),
    ],
)
def test_the_authors_architectures_have_their_defaults(flags, expected, twenty_tokens, tmp_path):
    shape = ["--encoder-embed-dim", 128, "--encoder-layers", 1, "--decoder-layers", 1]
    train(twenty_tokens, tmp_path, *UNCHANGED, "--disable-validation", *shape, *flags.split())
    assert sizes(tmp_path / "checkpoint_last.pt") == (expected, "relu")


def test_a_run_goes_on_with_the_model_that_it_began_with(twenty_tokens, tmp_path):
    flags = [*UNCHANGED, "--arch", "block", "--disable-validation", "--encoder-embed-dim", 16]
    flags += ["--encoder-layers", 1, "--decoder-layers", 1]
    # What the first release built from those flags.
    released = [f"--{stack}-ffn-embed-dim=2048" for stack in ("encoder", "decoder")]
    released += [f"--{stack}-attention-heads=8" for stack in ("encoder", "decoder")]
    released += ["--activation-fn=gelu"]
    train(twenty_tokens, tmp_path, *flags, *released, "--block-size", 4)
    flags = flags[:-4]  # the numbers of layers need not be given again
    with pytest.raises(specdec.SpecDecError, match="--scale-embedding set to False"):
        train(twenty_tokens, tmp_path, *flags, "--scale-embedding")
    with pytest.raises(specdec.SpecDecError, match=r"does not fit these flags: its .*positions"):
        train(twenty_tokens, tmp_path, *flags, "--max-target-positions", 99)
    train(twenty_tokens, tmp_path, *flags, "--max-update", 2)
    last = tmp_path / "checkpoint_last.pt"
    assert torch.load(last)["optimizer_history"][-1]["num_updates"] == 2
    assert sizes(last) == ([(2048, 8), (2048, 8)], "gelu")
    assert load(last).config.block_size == 4


@pytest.mark.parametrize("flag", ["--decoder-attention-heads=4", "--activation-fn=relu"])
def test_a_checkpoint_is_refused_where_it_would_give_other_logits(
    flag, authors_file, twenty_tokens, tmp_path
):
    flags = [*UNCHANGED, "--arch", "block", *TINY, "--restore-file", authors_file, *RESET, flag]
    with pytest.raises(specdec.SpecDecError, match=f"was trained with {flag.split('=')[0]}"):
        train(twenty_tokens, tmp_path, *flags)


def test_the_authors_drafter_with_no_soft_copy_is_restored_whole(
    authors_file, twenty_tokens, tmp_path
):
    content = torch.load(authors_file)
    del content["model"]["decoder.copy_attn.weight"]
    vars(content["cfg"]["model"]).update(arch="block_base", src_embedding_copy=False)
    torch.save(content, path := tmp_path / "plain.pt")
    flags = ["--arch", "block_base", "--encoder-layers", 2, "--decoder-layers", 2]
    flags += ["--max-source-positions", 24, "--max-target-positions", 24, "--dropout", 0]
    train(twenty_tokens, tmp_path, *UNCHANGED, *flags, "--restore-file", path, *RESET)
    restored = load(tmp_path / "checkpoint_last.pt")
    assert restored.config.model == load(path).config.model
    torch.testing.assert_close(restored.state_dict(), load(path).state_dict())


@pytest.mark.parametrize(
    ("rule", "passes"),
    [({}, 550), ({"beta": 3, "tau": 1}, 490), ({"beta": 5, "tau": 3}, 418)],
)
def test_full_size_passes_equal_those_of_the_authors_loop(rule, passes, first_lines):
    """Their decoding loop took this many with these two models."""
    generator = specdec.load(VERIFIER, drafter=BIDIRECTIONAL, device="cpu")
    results = generator.generate(first_lines("multi30k/test.en", 100), block_size=8, **rule)
    assert sum(result.passes for result in results) == passes


lengths_and_prefixes = st.lists(
    st.integers(1, 12).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n - 1))),
    min_size=1,
    max_size=5,
)


def blocks_of(rows, block_size, max_positions=12):
    lengths, prefixes = torch.tensor(rows).T
    targets = torch.arange(len(rows) * int(lengths.max())).view(len(rows), -1) % 20
    return targets, mask_blocks(targets, lengths, prefixes, block_size, max_positions)


@given(lengths_and_prefixes, st.integers(1, 6))
def test_block_masking_equals_a_loop(rows, block_size):
    targets, blocks = blocks_of(rows, block_size)
    answers = []
    for row, (length, prefix) in enumerate(rows):
        masks = min(block_size, 12 - prefix)
        assert blocks.masked[row][blocks.present[row]].tolist() == [False] * prefix + [True] * masks
        assert blocks.tokens[row, :prefix].tolist() == targets[row, :prefix].tolist()
        answers += targets[row, prefix : min(prefix + masks, length)].tolist()
    assert blocks.answers.tolist() == answers


@given(lengths_and_prefixes, st.integers(0, 4))
def test_revealing_takes_that_many_and_only_from_the_target(rows, count):
    _, blocks = blocks_of(rows, block_size=5)
    shown = blocks.revealing(torch.full([len(rows)], count))
    revealed = blocks.masked & ~shown.masked
    assert revealed.sum(1).tolist() == blocks.predicted.sum(1).clamp(max=count).tolist()
    assert torch.equal(shown.predicted | revealed, blocks.predicted)
    assert not (shown.predicted & revealed).any()


def test_prefixes_are_uniform():
    torch.manual_seed(0)
    counts = random_prefix_lengths(torch.full([8000], 4)).bincount()
    assert counts.tolist() == pytest.approx([2000] * 4, abs=150)


def test_glancing_reveals_a_share_of_the_mistakes(authors_file):
    model = load(authors_file)
    sources = encode(model, [[5, 9, 2]])
    # The tiny model never predicts token 12.
    blocks = mask_blocks(torch.full([1, 9], 12), torch.tensor([9]), torch.tensor([1]), 8, 24)
    counts = [glancing_loss(model, sources, blocks, ratio, 0.1).tokens for ratio in (0, 0.3, 0.5)]
    assert counts == [8, 6, 4]
    ratios = [GlancingSchedule(0.5, 0.2, 100).ratio(update) for update in (0, 50, 100, 900)]
    assert ratios == pytest.approx([0.5, 0.4, 0.3, 0.3])


def test_every_weight_gets_a_gradient_under_autocast():
    config = SpecDrafterCheckpoint(StoredModel.read(BIDIRECTIONAL)).config
    model = SpecDrafter(replace(config, copies_source=True))
    _, blocks = blocks_of([(9, 2), (4, 0)], block_size=8)
    with torch.autocast("cpu", torch.bfloat16):
        loss = glancing_loss(model, encode(model, [[5, 6, 2], [7, 2]]), blocks, 0.5, 0.1)
    loss.total.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 8)), min_size=2, max_size=4))
def test_a_row_depends_on_no_other_row_and_no_masked_token(shipped, rows):
    def states(rows, hidden):
        inputs = [list(range(9, 9 + prefix)) + [-1] * masks for prefix, masks in rows]
        tokens = flat(inputs)
        sources = encode(shipped, [list(range(5, 5 + masks)) for _, masks in rows])
        masked, lengths = tokens < 0, [len(row) for row in inputs]
        return shipped.decode(sources, tokens.masked_fill(masked, hidden), masked, lengths)

    alone = torch.cat([states([row], hidden=7) for row in rows])
    torch.testing.assert_close(states(rows, hidden=70), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("drafter", [DRAFTER, BIDIRECTIONAL], ids=["causal", "bidirectional"])
def test_validation_counts_the_passes_of_real_decoding(drafter):
    generator = specdec.load(VERIFIER, drafter=drafter, device="cpu")
    results = generator.generate(CAPTIONS, block_size=8, batch_size=5)
    tokenizer = generator.checkpoint.tokenizer
    model = load(drafter)
    sources = encode(model, [tokenizer.encode(text, 99)[0] for text in CAPTIONS])
    outputs = [torch.tensor(result.token_ids) for result in results]
    targets = torch.nn.utils.rnn.pad_sequence(outputs, batch_first=True)
    lengths = torch.tensor([len(output) for output in outputs])
    assert count_passes(model, sources, targets, lengths) == sum(r.passes for r in results)


def test_a_tree_needs_fewer_passes_than_a_chain_of_its_size(monkeypatch):
    monkeypatch.setattr(AdaptiveLength, "plan", lambda *_: (8, 0.0))
    monkeypatch.setattr(AdaptiveLength, "cutoff", lambda *_: 0.0)
    monkeypatch.setattr(Selection, "choose", lambda _: 0)
    generator = specdec.load(VERIFIER, drafter=BIDIRECTIONAL, device="cpu")
    chains, trees = generator.generate(CAPTIONS, block_size=8), generator.generate(CAPTIONS)
    assert [each.token_ids for each in trees] == [each.token_ids for each in chains]
    assert sum(each.passes for each in trees) < 0.95 * sum(each.passes for each in chains)


def with_a_spare_tensor(path, key, folder):
    content = torch.load(path)
    content["model"][key] = torch.ones(4)
    torch.save(content, folder / "spare.pt")
    return folder / "spare.pt"


@pytest.mark.parametrize(
    ("path", "key"),
    [
        (DRAFTER, "drafter.gate.weight"),
        (
            ROOT / "tests/released/767601a/stopped/work/checkpoints/checkpoint_last.pt",
            "gate.weight",
        ),
    ],
)
def test_a_tensor_that_is_not_read_is_refused(path, key, tmp_path):
    spare = with_a_spare_tensor(path, key, tmp_path)
    with pytest.raises(specdec.SpecDecError, match=f"has the tensor {key},"):
        specdec.load(VERIFIER, drafter=spare).generate(CAPTIONS, block_size=2)


def test_so_is_one_in_the_authors_format(authors_file, twenty_tokens, tmp_path):
    spare = with_a_spare_tensor(authors_file, "decoder.output_projection.bias", tmp_path)
    with pytest.raises(specdec.SpecDecError, match=r"has the tensor .*projection\.bias"):
        load(spare)
    flags = [*UNCHANGED, "--arch", "block", *TINY, "--src-embedding-copy", *RESET]
    flags += ["--max-source-positions", 24, "--max-target-positions", 24]
    # fairseq wraps any error of loading in a message of its own.
    with pytest.raises(Exception, match="Cannot load model parameters") as raised:
        train(twenty_tokens, tmp_path, *flags, "--restore-file", spare)
    assert "has the tensor decoder.output_projection.bias" in str(raised.value.__context__)


def test_a_newer_format_is_refused(tmp_path):
    content = torch.load(DRAFTER)
    content["cfg"]["model"].spec_drafter_format = 2
    torch.save(content, tmp_path / "newer.pt")
    with pytest.raises(specdec.SpecDecError, match="upgrade specdec"):
        specdec.load(VERIFIER, drafter=tmp_path / "newer.pt")
