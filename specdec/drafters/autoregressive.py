"""Draft with a smaller model that has the verifier's vocabulary (Leviathan et al. 2023)."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import Description, NewProposer, Proposer, Row, Workspace
from specdec.decoding.ranking import top_k
from specdec.decoding.request import shared_length
from specdec.decoding.tensor_blocks import PaddedDraft
from specdec.decoding.tensor_drafting import Histories, RowTensors, TensorProposer
from specdec.drafters.trees import Chain
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.opening import AnyCheckpoint
from specdec.model.blocks import Block, bucket, on_host
from specdec.model.cache import KVCache
from specdec.model.passes import Pass
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder

# A graph cannot stop at a doubtful token, so where the draft length adapts, a chain is this long.
_GRAPH_CHAIN_LENGTH = 3


def smaller_model(checkpoint: AnyCheckpoint) -> Description:
    def load(verifier: EncoderDecoder) -> NewProposer:
        model, size = checkpoint.load_model(verifier.backend), verifier.config.decoder.vocab_size

        def new(workspace: Workspace) -> Proposer | TensorProposer:
            is_one_graph = workspace.graphs.records and workspace.is_greedy
            return (RecordedChains if is_one_graph else AutoregressiveDrafter)(
                model, size, workspace.graphs
            )

        return new

    return Description(
        checkpoint.name,
        load,
        samples=True,
        is_hugging_face_model=not isinstance(checkpoint, FairseqCheckpoint),
        token_bytes=lambda model: checkpoint.config.decoder.cached_values * model.dtype.itemsize,
    )


class AutoregressiveDrafter(Proposer):
    """The host reads each token, so it can draw it, or stop at a doubtful one."""

    def __init__(self, model: EncoderDecoder, verifier_vocab_size: int, graphs: Graphs) -> None:
        self._model, self._verifier_vocab_size, self._graphs = model, verifier_vocab_size, graphs
        self._cache = model.new_cache(graphs)
        # By slot: the tokens that are in the cache.
        self._cached: dict[int, list[int]] = {}

    def start(self, rows: Sequence[Row]) -> None:
        _start(self._model, self._cache, rows, self._graphs)
        self._cached |= {row.slot: [] for row in rows}

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        for row in rows:
            # Rejected tokens are forgotten. The newest is always fed again, for its logits.
            length = shared_length([self._cached[row.slot], row.tokens[:-1]])
            self._cached[row.slot], self._cache.lengths[row.slot] = row.tokens[:length], length
        chains = [Chain(row) for row in rows]
        while growing := [chain for chain in chains if self._can_grow(chain)]:
            Chain.grow(growing, Chain.scores(growing, self._next_logits(growing)))
        return [chain.block for chain in chains]

    def _can_grow(self, chain: Chain) -> bool:
        positions = self._model.config.decoder.max_positions
        # Another token costs a pass of this model too, so the threshold is higher.
        is_likely = chain.can_grow(math.sqrt(chain.row.threshold))
        return is_likely and (positions is None or len(chain.history) <= positions)

    def _next_logits(self, chains: list[Chain]) -> Tensor:
        """One pass of the small model: [chains, the verifier's vocabulary]."""
        vocab_size = self._model.config.decoder.vocab_size
        blocks = []
        for chain in chains:
            unseen = chain.history[len(self._cached[chain.row.slot]) :]
            blocks.append(Block.chain(chain.row.slot, _within(unseen, vocab_size)))
        ends = [end - 1 for end in accumulate(len(block.tokens) for block in blocks)]
        logits = self._model.logits(self._model.decode(self._cache, blocks, self._graphs)[ends])
        for chain, block in zip(chains, blocks, strict=True):
            self._cache.keep(block.slot, block.paths[-1])
            self._cached[block.slot] = list(chain.history)
        return _resized(logits, self._verifier_vocab_size)


class RecordedChains(TensorProposer):
    """A greedy chain in one graph."""

    def __init__(self, model: EncoderDecoder, verifier_vocab_size: int, graphs: Graphs) -> None:
        self._model, self._verifier_vocab_size, self._graphs = model, verifier_vocab_size, graphs
        self.cache = graphs.new_cache(model.config.decoder, model.dtype)

    @property
    def stores(self) -> tuple:
        return self._model, self.cache

    def start(self, rows: Sequence[Row]) -> None:
        _start(self._model, self.cache, rows, self._graphs)

    def most_tokens(self, row: Row) -> int:
        return row.request.settings.block_size or _GRAPH_CHAIN_LENGTH

    def prepare(self, rows: Sequence[Row], histories: Histories) -> tuple:
        cache, tensors = self.cache, RowTensors.of(rows, self._graphs, self.most_tokens(rows[0]))
        # The host never sees the drafts, so the accepted tokens are read again.
        unread = {row.slot: row.tokens[cache.lengths[row.slot] :] for row in rows}
        # With at least this size, one graph serves however many tokens the last pass accepted.
        sizes = {slot: max(len(tokens), 1 + tensors.depth) for slot, tokens in unread.items()}
        extent = cache.extent(sizes, cells=bucket(max(sizes.values())) + tensors.depth)
        inputs, by_row = Pass.chains(extent, cache), extent.rows(unread)
        tokens = [own + own[-1:] * (extent.sizes[0] - len(own)) for own in by_row]
        cache.lengths |= {row.slot: len(row.tokens) for row in rows}
        return tensors, inputs, on_host(tokens), on_host([len(own) - 1 for own in by_row])

    def draft(
        self, histories: Histories, rows: RowTensors, inputs: Pass, tokens: Tensor, newest: Tensor
    ) -> PaddedDraft:
        """`tokens` are the rows' unread ones, and `newest` has the index of each row's last."""
        model, rules, written = self._model, rows.rules, histories.tokens[rows.slots]
        assert rows.forced is not None
        positions = rows.lengths - 1
        steps: list[tuple[Tensor, Tensor]] = []
        for forced in rows.forced.unbind(1):
            known = tokens.clamp(max=model.config.decoder.vocab_size - 1)
            states = model.run_pass(self.cache, inputs, known)
            if not steps:
                states = states.unflatten(0, tokens.shape).take_along_dim(newest[:, None, None], 1)[
                    :, 0
                ]
                inputs = inputs._replace(starts=inputs.starts + newest)
            logits = _resized(model.logits(states), self._verifier_vocab_size)
            steps.append(top_k(rules.scores(logits, written, positions, forced), 1, True))
            tokens, positions = steps[-1][1], positions + 1
            if rules.reads_history:
                written = written.scatter(1, positions[:, None], tokens)
            extent = inputs.extent._replace(sizes=(1,) * len(tokens))
            inputs = inputs._replace(extent=extent, starts=inputs.starts + 1)
        confidence, drafted = (torch.cat(each, dim=1) for each in zip(*steps, strict=True))
        return PaddedDraft.chains(drafted, confidence)


def _start(model: EncoderDecoder, cache: KVCache, rows: Sequence[Row], graphs: Graphs) -> None:
    encoder = model.config.encoder
    sources = [_within(r.request.source[: encoder.max_positions], encoder.vocab_size) for r in rows]
    model.start(cache, [row.slot for row in rows], sources, graphs)


def _resized(logits: Tensor, vocab_size: int) -> Tensor:
    spare = vocab_size - logits.shape[1]
    return F.pad(logits, (0, spare), value=-math.inf) if spare else logits


def _within(tokens: list[int], vocab_size: int) -> list[int]:
    """Models with one tokenizer may still pad their tables to different sizes."""
    return [min(token, vocab_size - 1) for token in tokens]
