"""An engine's drafters. `auto` has several members, and any other choice has one, or none."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from specdec.decoding.drafting import (
    Description,
    NewProposer,
    PaddedDraft,
    Proposer,
    Row,
    Workspace,
)
from specdec.decoding.request import Request
from specdec.decoding.step import Plan
from specdec.model.blocks import Block
from specdec.model.transformer import EncoderDecoder


class Members:
    """Of several members, each is loaded at its first draft. A lone one is loaded at once."""

    def __init__(self, model: EncoderDecoder, descriptions: Sequence[Description]) -> None:
        self.model, self.are_several = model, len(descriptions) > 1
        self.descriptions = [
            each for each in descriptions if each.runs_on(model.backend) or not self.are_several
        ]
        self._loaded: dict[int, NewProposer] = {}
        if len(descriptions) == 1:
            self.load(0)
        self.reads_states = any(each.reads_states for each in self.descriptions)
        self.sees_every_pass = any(each.sees_every_pass for each in self.descriptions)
        self.token_bytes = sum(each.token_bytes(model) for each in self.descriptions)

    def load(self, index: int) -> NewProposer:
        if index not in self._loaded:
            self._loaded[index] = self.descriptions[index].load(self.model)
        return self._loaded[index]


class BatchDrafter:
    """Asks each row's member, and cuts the drafts down to what is worth verifying.

    A member starts a row only at its first draft for that row, so an idle member costs nothing.
    """

    def __init__(self, members: Members, workspace: Workspace) -> None:
        self.members, self._workspace = members, workspace
        self._vocab_size = members.model.config.decoder.vocab_size
        # By the member's index.
        self.proposers: dict[int, Proposer] = {}
        self._started_slots: dict[int, set[int]] = defaultdict(set)

    def forget(self, slots: Sequence[int]) -> None:
        """These slots now hold other outputs."""
        for started in self._started_slots.values():
            started.difference_update(slots)

    def draft(self, rows: Sequence[Row], may_stay: bool = False) -> list[Block] | PaddedDraft:
        """Trimmed blocks. With `may_stay`, a draft that is on the device stays there, untrimmed."""
        blocks: dict[Row, Block] = {}
        for (index, _), own in self._groups(rows).items():
            draft = self._ready(index, own).draft(own)
            if isinstance(draft, PaddedDraft):
                if may_stay:
                    return draft
                draft = draft.blocks(own)
            blocks.update(zip(own, map(self._trimmed, draft, own), strict=True))
        return [blocks.get(row) or row.empty_block() for row in rows]

    def blocks(self, plan: Plan) -> list[Block]:
        """Each row's block for the next pass."""
        blocks = self.draft(plan.rows)
        assert isinstance(blocks, list)
        if plan.prune([block.path_probs[1:] for block in blocks], len(blocks)):
            blocks = list(map(self._trimmed, blocks, plan.rows))
        return [
            with_forced_prefix(b, row.request) for b, row in zip(blocks, plan.rows, strict=True)
        ]

    def _groups(self, rows: Sequence[Row]) -> Mapping[tuple[int, Hashable], Sequence[Row]]:
        """By member. In PyTorch, one draft also has one set of rules, and one block size."""
        if self.members.sees_every_pass:
            return {(0, None): rows}
        groups: dict[tuple[int, Hashable], list[Row]] = defaultdict(list)
        for row in rows:
            if row.limit:
                rules, settings = row.request.rules, row.request.settings
                kind = self.members.model.native or (rules.shared_part(), settings.block_size)
                groups[row.drafter, kind].append(row)
        # In a graph there is one group, and every slot needs its row.
        return dict.fromkeys(groups, rows) if self._workspace.graphs.records else groups

    def _ready(self, index: int, rows: Sequence[Row]) -> Proposer:
        if index not in self.proposers:
            self.proposers[index] = self.members.load(index)(self._workspace)
        started = self._started_slots[index]
        if new := [row for row in rows if row.slot not in started]:
            self.proposers[index].start(new)
            started.update(row.slot for row in new)
        return self.proposers[index]

    def _trimmed(self, block: Block, row: Row) -> Block:
        """Without tokens that are unlikely, out of range, past an EOS or over the row's limit."""
        if len(block.tokens) == 1:
            return block
        kept, eos_tokens = row.empty_block(), row.request.rules.eos_tokens
        # For each token that can have children: its index in `kept`, by its index in `block`.
        new_index = {0: 0}
        nodes = zip(block.tokens[1:], block.parents[1:], block.path_probs[1:], strict=True)
        for index, (token, parent, path_prob) in enumerate(nodes, start=1):
            if len(kept.tokens) > row.limit:
                break
            if parent in new_index and 0 <= token < self._vocab_size and path_prob >= row.threshold:
                added = kept.add(token, new_index[parent], path_prob)
                if token not in eos_tokens:
                    new_index[index] = added
        # A draw counts even if its token is dropped. Otherwise the samples would be biased.
        kept.distributions = {i: q for i, q in block.distributions.items() if i < len(kept.tokens)}
        return kept


def forced_draft(request: Request) -> Sequence[int]:
    """The rest of the request's forced prefix, if that is long enough to be a draft."""
    rules = request.rules
    rest = rules.forced_prefix[len(request.tokens) - 1 : rules.max_new_tokens - 1]
    return rest if len(rest) > 1 else ()


def with_forced_prefix(block: Block, request: Request) -> Block:
    """While a request has a forced prefix to write, the rest of that prefix is its draft."""
    if not (rest := forced_draft(request)):
        return block
    # fairseq's prefixes may hold an EOS, and nothing can follow that.
    end = next(
        (i + 1 for i, token in enumerate(rest) if token in request.rules.eos_tokens), len(rest)
    )
    return Block.chain(block.slot, [request.tokens[-1], *rest[:end]])
