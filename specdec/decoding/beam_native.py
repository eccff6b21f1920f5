"""Beam search in C: one call scores the nodes and advances the searches. See csrc/beam_pass.h."""

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from specdec.decoding.beam import BeamStep
from specdec.decoding.beam_search import USUAL_SCORE, Search
from specdec.decoding.packing import rules_struct
from specdec.decoding.request import Output, Request
from specdec.decoding.step import overflow_error
from specdec.kernels.bindings import (
    ABSENT,
    C,
    GrowingList,
    Library,
    Pointer,
    array_of,
    buffer,
    call,
    integers,
    struct,
    zeros,
)
from specdec.model.blocks import Block
from specdec.model.native_cache import NativeCache

_STOPPING = {False: C.STOPS_BY_ESTIMATE, True: C.STOPS_EARLY, "never": C.STOPS_BY_BOUND}


class NativeSearch(Search[int]):
    """A node is an index into the C code's list."""

    def __init__(self, library: Library, request: Request) -> None:
        super().__init__(request)
        self._library, size = library, self.settings.size
        self._nodes, self._candidates = GrowingList("BeamNode"), GrowingList("Candidate")
        self._guesses = ABSENT
        # By the number of the pass.
        self._pass_states: dict[int, Tensor] = {}
        nodes = self._nodes.first(1)
        nodes[0][0] = {"token": self.rules.start_token, "parent": -1, "length": 1, "cell": -1}
        self.native = struct(
            "Search",
            rules=rules_struct(self.rules),
            slot=request.slot,
            source_length=len(request.source),
            size=size,
            ranks_like_fairseq=request.settings.ranks_like_fairseq,
            length_penalty=self.settings.length_penalty,
            stopping=_STOPPING[self.settings.early_stopping],
            nodes=nodes,
            beams=zeros("Beam", 3 * size),
            finished=zeros("Extension", size),
            node_count=1,
            beam_count=1,
            unscored=1,
        )

    @property
    def unscored_count(self) -> int:
        return self.native.unscored

    def predicted(self, steps: int) -> list[tuple[int, int]]:
        room = (steps + 1) * self.settings.size
        self._make_room(room)
        met, count = zeros("int64_t", 2 * room), zeros("int64_t", 1).data
        call(self._library.predict_beams, self.native, steps, USUAL_SCORE, met, count)
        flat = list(met.data[0 : 2 * count[0]])
        return list(zip(flat[::2], flat[1::2], strict=True))

    def add_draft(self, root: int, block: Block) -> list[int]:
        if len(block.tokens) == 1:
            return [root]
        self._make_room(len(block.tokens) - 1)
        nodes = integers([root] * len(block.tokens))
        draft = integers(block.tokens), integers(block.parents)
        call(self._library.add_draft, self.native, *draft, nodes)
        return list(nodes.data)

    def tokens(self, node: int) -> list[int]:
        agreed = self.request.tokens
        return agreed + [each.token for each in self._path(node, len(agreed))]

    def states(self, node: int, first: int) -> list[Tensor]:
        return self._states(self.native.nodes.data[node].parent, first)

    def prepare(self, guesses: list[int]) -> int:
        """Before a pass. Returns how many cells of its slot that pass may use."""
        native, size = self.native, self.settings.size
        if guesses or self._guesses.length:
            native.guesses = self._guesses = integers(guesses)
        cells = native.cells + native.unscored + len(guesses)
        native.candidates = self._candidates.first(cells * (size + len(self.rules.eos_tokens)))
        self._make_room(size)
        return cells

    def take_pass(self, states: Tensor | None) -> None:
        """After a pass, with its [nodes, width] states if anything reads them."""
        native, request = self.native, self.request
        if native.has_overflowed:
            request.error = overflow_error([math.nan])
            return
        if states is not None:
            self._pass_states[request.passes] = states
        self._count_pass(native.steps)
        request.cells = native.cells
        if native.beam_count:
            request.tokens = self.tokens(native.agreed)
        else:
            count = min(native.finished_count, self.settings.outputs)
            self._finish([self._output_of(native.finished.data[i]) for i in range(count)])
            self._pass_states = {}

    def _output_of(self, ending: Pointer) -> Output:
        path = [*self._path(ending.node, 0), ending]
        tokens, log_probs = [each.token for each in path], [each.log_prob for each in path[1:]]
        states = self._states(ending.node, 0) if self.request.settings.keeps_states else []
        return self._output(tokens, log_probs, ending.score, states)

    def _make_room(self, nodes: int) -> None:
        self.native.nodes = self._nodes.first(self.native.node_count + nodes)

    def _states(self, node: int, first: int) -> list[Tensor]:
        path = self._path(node, first)
        return [self._pass_states[each.pass_number][each.row : each.row + 1] for each in path]

    def _path(self, index: int, skipped: int) -> list[Pointer]:
        """The nodes from the root down to this one, without the first few."""
        nodes, path = self.native.nodes.data, []
        while index >= 0 and (node := nodes[index]).length > skipped:
            path.append(node)
            index = node.parent
        return path[::-1]


class NativeBeamStep(BeamStep[NativeSearch]):
    @staticmethod
    def batch_key(request: Request) -> Hashable:
        return request.settings.beams and request.settings.beams.size

    def new_search(self, request: Request) -> NativeSearch:
        assert self.model.native
        return NativeSearch(self.model.native.library, request)

    def advance(
        self, searches: list[NativeSearch], guesses: list[list], keeps_states: bool
    ) -> None:
        model, cache = self.model.native, self.cache
        assert model
        assert isinstance(cache, NativeCache)
        pairs = list(zip(searches, guesses, strict=True))
        cache.reserve({search.request.slot: search.prepare(own) for search, own in pairs})
        rows = sum(search.unscored_count + len(own) for search, own in pairs)
        states = torch.empty(rows, self.model.config.width, dtype=torch.float32)
        given = array_of("Search *", [search.native for search in searches])
        call(model.library.advance_searches, model.decoder, cache.native(), given, buffer(states))
        for search in searches:
            search.take_pass(states if keeps_states else None)
