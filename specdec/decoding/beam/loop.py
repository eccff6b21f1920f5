"""The loop's pass for beam search: score the beams and some guesses, then replay the steps."""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from specdec.decoding.beam.lookahead import BeamDrafts, Guess, foreseen
from specdec.decoding.beam.search import Node, Option, Search
from specdec.decoding.costs import PassCosts, pass_costs
from specdec.decoding.drafting import SourceRow
from specdec.decoding.economy import Ledger
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.loop import Batch, Loop
from specdec.decoding.rows import Row
from specdec.decoding.verification import apply_rules, checked
from specdec.errors import SpecDecError
from specdec.options import BeamSettings

# How far ahead of the beams the default block size looks.
_STEPS_AHEAD = 6
_LEAST_ASKED, _HOPELESS = 0.2, 0.85


@dataclass(kw_only=True)
class BeamLoop(Loop):
    """Its rows are searches. The block size is how many steps ahead of the beams it drafts."""

    settings: BeamSettings

    def _new_row(self, index: int, rules: LogitRules, source: SourceRow) -> Row:
        row = super()._new_row(index, rules, source)
        return Search(**vars(row), settings=self.settings, source=source)

    def _start(self, batch: Batch, sources: list[SourceRow]) -> None:
        vocab_size, slots_each = self.model.config.decoder.vocab_size, 2 * self.settings.size
        batch.drafter_state = batch.drafter_state or BeamDrafts(
            self.drafter, vocab_size, slots_each
        )

    def _advance(self, batch: Batch) -> None:
        searches = [row for _, row in sorted(batch.rows.items()) if isinstance(row, Search)]
        began = time.perf_counter()
        wanted = {
            search.source.slot: [beam.node for beam in search.beams if beam.node.options is None]
            for search in searches
        }
        guesses = self._guesses(batch.drafter_state, searches, sum(map(len, wanted.values())))
        for guess in guesses or ():
            wanted[guess.search.source.slot].append(guess.node)
        draft_seconds = time.perf_counter() - began

        self._score(batch, searches, list(wanted.values()))
        for search in searches:
            search.replay()
            if not (search.beams or search.finished):
                raise SpecDecError("the logit rules ban every token, so beam search has no output")
        if self.block_size is None:
            cost = self._costs.of(sum(map(len, wanted.values())))
            cost += 0 if guesses is None else self._ledger.draft_cost(draft_seconds)
            steps = sum(search.yields[-1] for search in searches) / len(searches)
            self._ledger.settle(steps - cost / self._costs.of(len(searches) * self.settings.size))

    def _guesses(
        self, drafts: BeamDrafts, searches: list[Search], needed: int
    ) -> list[Guess] | None:
        """Those to score beside the beams, parents first. None if no drafter was asked."""
        if self.block_size is not None:
            return _guessed(drafts, searches, self.block_size, 0.0) if self.block_size else None
        beams, costs = len(searches) * self.settings.size, self._costs
        # A guess that proves right saves one beam's share of a plain step.
        price = beams / costs.of(beams)
        least = max(price * (costs.of(3 * beams) - costs.of(beams)) / (2 * beams), _LEAST_ASKED)
        if self._ledger.pause or least > _HOPELESS:
            return None
        guesses = _guessed(drafts, searches, _STEPS_AHEAD, least)
        return guesses[: costs.worth_adding(needed, [guess.chance for guess in guesses], price)]

    def _score(self, batch: Batch, searches: list[Search], wanted: list[list[Node]]) -> None:
        """As in transformers' beam search, the logit rules act on log-probabilities."""
        pairs = list(zip(searches, wanted, strict=True))
        states = self.model.decode(batch.cache, [search.block(nodes) for search, nodes in pairs])
        log_probs = self.model.logits(states).log_softmax(dim=-1)
        scores = log_probs.clone()
        apply_rules(scores, [(each.rules, node.tokens) for each, nodes in pairs for node in nodes])
        count = min(max(search.options_needed for search in searches), scores.shape[1])
        best, tokens = scores.topk(count)
        columns = tokens.tolist(), best.tolist(), log_probs.gather(1, tokens).tolist()
        scored = zip(states, *columns, strict=True)
        for nodes in wanted:
            for node, (state, ids, after, before) in zip(
                nodes, islice(scored, len(nodes)), strict=True
            ):
                options = map(Option, ids, after, checked(before))
                node.state, node.options = state, [o for o in options if o.score > -math.inf]

    @cached_property
    def _costs(self) -> PassCosts:
        return pass_costs(self.model)

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self._costs)


def _guessed(drafts: BeamDrafts, searches: list[Search], steps: int, least: float) -> list[Guess]:
    """The likeliest first, which puts each after its parent. The beams themselves are left out."""
    tips = [tip for search in searches for tip in foreseen(search, steps) if tip.chance >= least]
    guesses = [tip for tip in tips if tip.chance < 1] + drafts.extend(tips, steps, least)
    # A drafter may name a token twice.
    distinct = {guess.node: guess for guess in sorted(guesses, key=lambda guess: guess.chance)}
    return sorted(distinct.values(), key=lambda guess: (-guess.chance, len(guess.node.tokens)))
