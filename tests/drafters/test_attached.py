"""The attached Spec-Drafter: its drafts, and that training and decoding see the same model."""

import itertools
import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from attached_tools import Untrained
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_greedy
from scripted import running_row
from tiny import SENTENCES

import specdec
from specdec.decoding.drafting import Workspace
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.tensor_drafting import Histories, RowTensors
from specdec.drafters.attached import loss
from specdec.drafters.attached.drafter import AttachedDrafter
from specdec.drafters.attached.loss import Queries
from specdec.drafters.attached.pointer_generator import ExtendedVocabulary
from specdec.drafters.attached.teacher import ShortlistCache
from specdec.drafters.attached.weights import AttachedWeights
from specdec.drafters.tensor_tree import TensorTree, bare_roots
from specdec.model.backend import Backend
from specdec.model.blocks import Ragged
from specdec.model.recording import Graphs
from specdec.training.muon import Muon

UNPADDED = Graphs(torch.device("cpu"), records=False)


@pytest.fixture(scope="module")
def untrained(tiny):
    return cache(lambda name: Untrained(tiny(name)))


def predict(drafter, batch=None):
    model, embedding, batch = drafter.model, drafter.teacher.embedding, batch or drafter.batch
    shortlist = ShortlistCache().shortlist(model, embedding, drafter.sources, batch)
    return loss.predict(model, embedding, batch, shortlist)


def probabilities(drafter, prediction):
    """Each query's probability for every token of the verifier's."""
    model, embedding = drafter.model, drafter.teacher.embedding
    table = model.output_vectors(embedding, model.vocabulary)
    logits = torch.cat(
        [prediction.states @ table.T + model.vocabulary_bias, prediction.copy_logits], 1
    )
    candidate_ids = prediction.candidates.tokens.flatten(1)[prediction.queries.layout.rows]
    tokens = torch.cat([model.vocabulary.expand(len(logits), -1), candidate_ids], dim=1)
    return torch.zeros(len(logits), len(embedding)).scatter_add(1, tokens, logits.softmax(dim=1))


@pytest.mark.parametrize("name", ["bart", "t5-gated", "marian-separate"])
def test_strict_output_is_greedy(name, untrained, tiny, reference, tmp_path):
    generator = specdec.load(tiny(name), drafter=untrained(name).save(tmp_path), device="cpu")
    texts = SENTENCES[:5]
    expected = [reference(name).greedy(text, max_new_tokens=14) for text in texts]
    for options in ({"batch_size": 1}, {"batch_size": 2, "block_size": 30}, {"block_size": 1}):
        results = generator.generate(texts, max_new_tokens=14, **options)
        for result, each in zip(results, expected, strict=True):
            assert_greedy(result, each)
        if options.get("block_size") == 30:
            assert sum(r.passes for r in results) < sum(len(r.token_ids) for r in results)


@torch.no_grad()
def test_cached_drafts_are_what_training_predicts(untrained, monkeypatch):
    """Requests advance unevenly, and the target's path must have its training probabilities."""
    monkeypatch.setattr("specdec.drafters.attached.drafter.MOST_GUESSES", 40)
    monkeypatch.setenv("SPECDEC_NATIVE", "0")
    each = untrained("t5")
    batch, prediction = each.batch, predict(each)
    queries, right = prediction.queries, probabilities(each, prediction)
    right = right.gather(1, prediction.targets[:, None])[:, 0]
    keys = zip(queries.anchors.tolist(), queries.depths.tolist(), strict=True)
    expected = dict(zip(keys, right.tolist(), strict=True))

    table = torch.nn.Embedding.from_pretrained(each.teacher.embedding)
    weights = AttachedWeights(each.model, table, Backend.choose("cpu"))
    drafter = AttachedDrafter(weights, Workspace(None, UNPADDED))
    encoded = batch.encoder_states.split(batch.source_lengths)
    decoded = batch.decoder_states.split(batch.target_lengths)
    firsts = [0, *itertools.accumulate(batch.target_lengths)]

    def row_at(slot, end):
        tokens = [0, *each.targets[slot][:end].tolist()]
        row = running_row(each.sources[slot].tolist(), tokens, 300, slot=slot)
        row.request.encoder_states, row.decoder_states = encoded[slot], [decoded[slot][:end]]
        return row

    slots, depths, histories = range(3), set(), Histories(each.teacher._verifier, UNPADDED)
    drafter.start([row_at(slot, 0) for slot in slots])
    for step in range(5):
        rows = [
            row_at(slot, end)
            for slot in slots
            if (end := step * (slot + 1)) < len(decoded[slot]) and (step, slot) != (1, 1)
        ]
        histories.update(rows, with_states=True)
        arguments, blocks = drafter.prepare(rows, histories), [row.empty_block() for row in rows]
        drafter.draft(histories, *arguments).add_to(blocks, rows[0].slot)
        for row, block in zip(rows, blocks, strict=True):
            nodes = list(zip(block.parents, block.tokens, strict=True))
            parent, written = 0, len(row.tokens) - 1
            assert len(nodes) - 1 == row.limit
            for depth, token in enumerate(each.targets[row.slot][written:].tolist()):
                if (parent, token) not in nodes:
                    break
                before, parent = block.path_probs[parent], nodes.index((parent, token))
                trained = expected[firsts[row.slot] + written, depth]
                assert block.path_probs[parent] / before == pytest.approx(trained, rel=0.02)
                depths.add(depth)
    assert depths >= {0, 1}


@torch.no_grad()
def test_no_query_sees_what_decoding_would_not_know(untrained):
    each, cut = untrained("t5"), 3
    before = predict(each)
    anchors, predicted = before.queries.anchors, before.queries.predicted
    states, target = each.batch.decoder_states.clone(), each.batch.target.clone()
    states[cut] += 1
    changed = (
        predict(each, replace(each.batch, decoder_states=states)).states != before.states
    ).any(1)
    assert changed.equal((anchors > cut) & (before.queries.layout.rows == 0))
    target[cut] += 1
    changed = (predict(each, replace(each.batch, target=target)).states != before.states).any(1)
    assert changed[predicted == cut + 1].all()
    assert not changed[(predicted <= cut) | (before.queries.layout.rows > 0)].any()


@torch.no_grad()
def test_the_loss_and_top_k_sum_over_each_tokens_copy_candidates(untrained):
    each = untrained("bart")
    model, embedding, prediction = each.model, each.teacher.embedding, predict(each)
    expected = probabilities(each, prediction)
    right = expected.gather(1, prediction.targets[:, None]) + 1e-9
    torch.testing.assert_close(loss.token_loss(model, embedding, prediction), -right.log().sum())

    table = model.output_vectors(embedding, model.vocabulary)
    logits, rows = (
        prediction.states @ table.T + model.vocabulary_bias,
        prediction.queries.layout.rows,
    )
    extended = ExtendedVocabulary.of(model.vocabulary, prediction.candidates)
    top_probs, tokens = extended.top_k(logits, prediction.copy_logits, rows, 10)
    torch.testing.assert_close(top_probs, expected.topk(10).values)
    torch.testing.assert_close(top_probs, expected.gather(1, tokens))
    assert not torch.isin(tokens, model.vocabulary).all()  # some can only be copied


def test_training_in_bfloat16_has_nearly_float32s_gradients(tiny):
    drafter = Untrained(tiny("bart"))
    model, embedding, gradients = drafter.model.train(), drafter.teacher.embedding, []
    for enabled in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            total = loss.token_loss(model, embedding, predict(drafter))
        gradients.append(torch.autograd.grad(total, list(model.layers.parameters())))
    for exact, rounded in zip(*gradients, strict=True):
        assert (rounded - exact).norm() < 0.2 * exact.norm()


def test_later_depths_are_trained_less_often():
    torch.manual_seed(0)
    counts = Queries(Ragged([4000], torch.device("cpu")), 4, decay=0.5).depths.bincount()
    assert counts.tolist() == pytest.approx([4000, 2000, 1000, 500], rel=0.1)
    assert counts[0] == 4000


def test_the_lexical_shortlist_of_t5_holds_translations():
    texts = [f"translate English to German: {text}" for text in ("A red house.", *SENTENCES[:5])]
    each = Untrained("google-t5/t5-small", vocabulary_size=2000, texts=texts)
    _, shortlist = ShortlistCache().shortlist(
        each.model, each.teacher.embedding, each.sources, each.batch
    )
    house, haus = 629, 4598
    assert haus in shortlist[each.sources[0].tolist().index(house)]


def tree_row(limit, threshold=0.0, **rules):
    return running_row([5], [9], limit, threshold, LogitRules(9, (0,), 100, **rules))


def grown(row, guess, depth):
    rows = RowTensors.of([row], UNPADDED, depth)
    tree = TensorTree(bare_roots(rows), rows, None, UNPADDED)
    paths = [()]
    while True:
        guesses = [guess(path) for path in paths]
        probabilities = torch.tensor([[*each.values()] for each in guesses], dtype=torch.float64)
        if not tree.grow(probabilities, torch.tensor([[*each] for each in guesses])):
            break
        new = zip(tree.frontier.origins.tolist(), tree.frontier.tokens.tolist(), strict=True)
        paths = [(*paths[parent], token) for parent, token in new]
    tree.draft().add_to([block := row.empty_block()], row.slot)
    return {tuple(block.draft_to(index)) for index in range(1, len(block.tokens))}


@settings(max_examples=40)
@given(st.integers(1, 12), st.sampled_from([0.0, 0.05]), st.randoms(use_true_random=True))
def test_a_tree_holds_the_likeliest_continuations(limit, threshold, draw):
    @cache
    def guess(path):
        weights = [draw.random() ** 3 + 1e-3 for _ in range(3)]
        return {token: weight / sum(weights) for token, weight in enumerate(weights)}

    path_probs = {
        path: math.prod(guess(path[:index])[token] for index, token in enumerate(path))
        for depth in (1, 2, 3)
        for path in itertools.product(range(3), repeat=depth)
        if 0 not in path[:-1]  # nothing follows EOS
    }
    best = sorted(path_probs, key=path_probs.get, reverse=True)[:limit]
    tree = grown(tree_row(limit, threshold), guess, depth=3)
    assert tree == {path for path in best if path_probs[path] >= threshold}


def test_a_tree_follows_the_logit_rules():
    row = tree_row(3, forced_first_token=7, suppress_tokens=(1,))
    assert grown(row, lambda _: {1: 0.8, 2: 0.18, 3: 0.02}, depth=3) == {(7,), (7, 2), (7, 2, 2)}


def test_the_optimizer_is_pytorchs_muon_and_adam():
    torch.manual_seed(0)
    ours = [torch.zeros(48, 32), torch.zeros(48, 32), torch.zeros(8), torch.zeros(3, 40)]
    theirs = [tensor.clone() for tensor in ours]
    optimizers = [
        Muon(ours, lr=0.1, weight_decay=0.5),
        torch.optim.Muon(theirs[:2], 0.1, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(theirs[2:], 0.1, betas=(0.9, 0.98)),
    ]
    for _ in range(3):
        for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            mine.grad = torch.randn_like(mine) * 100**index
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for mine, other in zip(ours[:2], theirs, strict=False):
        assert (mine - other).norm() < 0.05 * other.norm()  # theirs is in bfloat16
    torch.testing.assert_close(ours[2:], theirs[2:])
