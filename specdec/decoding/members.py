"""An engine's drafters. `auto` has several members, and any other choice has one, or none."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from specdec.decoding.drafting import Description, NewProposer, Proposer, Row, Workspace
from specdec.decoding.request import Request
from specdec.decoding.step import Plan
from specdec.decoding.tensor_blocks import PaddedDraft, Trees, fill
from specdec.decoding.tensor_drafting import Histories, RowTensors, TensorProposer
from specdec.hardware import release_freed_memory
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

    def is_loaded(self, index: int) -> bool:
        return index in self._loaded

    def load(self, index: int) -> NewProposer:
        if index not in self._loaded:
            self._loaded[index] = self.descriptions[index].load(self.model)
            release_freed_memory()
        return self._loaded[index]


class Deferred(NamedTuple):
    """A draft that the device is yet to make, and that the host will never see."""

    member: int
    # By slot, for the rows that it drafts for.
    limits: dict[int, int]
    depth: int
    # The arguments of `TensorProposer.draft`, on the host. None if there is nothing to draft.
    arguments: tuple | None


class BatchDrafter:
    """Asks each row's member, and cuts the drafts down to what is worth verifying.

    A member starts a row only at its first draft for that row, so an idle member costs nothing.
    """

    def __init__(self, members: Members, workspace: Workspace) -> None:
        self.members, self._workspace = members, workspace
        self._vocab_size = members.model.config.decoder.vocab_size
        self.histories = Histories(members.model, workspace.graphs)
        # By the member's index.
        self.proposers: dict[int, Proposer | TensorProposer] = {}
        self._started_slots: dict[int, set[int]] = defaultdict(set)

    def forget(self, slots: Sequence[int]) -> None:
        """These slots now hold other outputs."""
        for started in self._started_slots.values():
            started.difference_update(slots)
        for slot in slots:
            self.histories.lengths.pop(slot, None)

    def draft(self, rows: Sequence[Row], deferred: Deferred | None = None) -> list[Block]:
        """Trimmed blocks. The rows of the `deferred` member get empty blocks."""
        blocks: dict[Row, Block] = {}
        for (index, _), own in self._groups(rows).items():
            if not deferred or index != deferred.member:
                proposer = self._ready(index, own)
                if isinstance(proposer, Proposer):
                    drafts = proposer.draft(own)
                else:
                    drafts = self._fetched(proposer, own)
                blocks.update(zip(own, map(self._trimmed, drafts, own), strict=True))
        return [blocks.get(row) or row.empty_block() for row in rows]

    def blocks(self, plan: Plan, deferred: Deferred | None = None) -> list[Block]:
        """Each row's block for the next pass."""
        blocks = self.draft(plan.rows, deferred)
        # Padding is almost free in a graph, so there nothing is pruned.
        prunes = not self._workspace.graphs.records
        if prunes and plan.prune([block.path_probs[1:] for block in blocks], len(blocks)):
            blocks = list(map(self._trimmed, blocks, plan.rows))
        return [
            with_forced_prefix(b, row.request) for b, row in zip(blocks, plan.rows, strict=True)
        ]

    def defer(self, rows: Sequence[Row]) -> Deferred | None:
        """Where passes are recorded: prepare the draft of the first member that runs on the device.

        A trace shows the rejected tokens, so under a trace no draft is deferred.
        """
        if not self._workspace.graphs.records or any(row.request.settings.traces for row in rows):
            return None
        for (index, _), own in self._groups(rows).items():
            if isinstance(proposer := self._ready(index, own), TensorProposer):
                free = [row for row in own if not forced_draft(row.request)]
                asked, arguments = self._prepared(proposer, free)
                depth = arguments[0].depth if arguments else 0
                return Deferred(index, {row.slot: row.limit for row in asked}, depth, arguments)
        return None

    def fill(self, trees: Trees, deferred: Deferred, arguments: tuple | None) -> None:
        """Make the deferred draft, from its arguments on the device, and write it into `trees`."""
        if arguments:
            proposer, graphs = self.proposers[deferred.member], self._workspace.graphs
            graphs.run("draft", _draft_into, trees, proposer, self.histories, *arguments)

    def _fetched(self, proposer: TensorProposer, rows: Sequence[Row]) -> list[Block]:
        """The draft of a member that runs on the device, for the host."""
        blocks, graphs = {row.slot: row.empty_block() for row in rows}, self._workspace.graphs
        asked, arguments = self._prepared(proposer, rows)
        if arguments:
            draft = graphs.run("draft", proposer.draft, self.histories, *graphs.send(arguments))
            draft.add_to([blocks[row.slot] for row in asked], arguments[0].first_slot)
        return list(blocks.values())

    def _prepared(
        self, proposer: TensorProposer, rows: Sequence[Row]
    ) -> tuple[list[Row], tuple | None]:
        """The rows that the member can draft for, and the arguments of its draft."""
        self.histories.update(rows, self.members.reads_states)
        limits = ((row, min(proposer.most_tokens(row), row.limit)) for row in rows)
        asked = [row if n == row.limit else replace(row, limit=n) for row, n in limits if n > 0]
        if not asked:
            return asked, None
        arguments = proposer.prepare(asked, self.histories)
        longest = max(len(row.tokens) for row in asked)
        self.histories.reserve(arguments[0].slots.stop, longest + arguments[0].depth)
        return asked, arguments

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
        return groups

    def _ready(self, index: int, rows: Sequence[Row]) -> Proposer | TensorProposer:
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


def _draft_into(
    trees: Trees, proposer: TensorProposer, histories: Histories, rows: RowTensors, *arguments: Any
) -> PaddedDraft:
    draft = proposer.draft(histories, rows, *arguments)
    fill(trees, draft, rows.limits, rows.thresholds, rows.rules.eos)
    return draft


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
