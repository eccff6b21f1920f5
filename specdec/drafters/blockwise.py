"""Blockwise Decoding (Stern et al. 2018), the baseline that SpecDec is compared with.

A feed-forward layer turns the state that chose the newest token into one state for each position
after it, and the verifier's own output layer reads those. So all guesses share one state, and none
of them attends to the source.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.decoding.drafting import Description, NewProposer, Proposer, Row
from specdec.decoding.ranking import top_k
from specdec.decoding.tensor_blocks import PaddedDraft
from specdec.decoding.tensor_drafting import Histories, RowTensors, TensorProposer
from specdec.errors import check_format, failing_as
from specdec.loaders.fairseq.stored import BLOCKWISE_SETTING, PREFIX, StoredModel
from specdec.loaders.identity import VerifierIdentity
from specdec.model.blocks import Block
from specdec.model.build import build_small_model
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder

FORMAT_VERSION = 1
# The verifier's output layer: [tokens, width] -> [tokens, vocabulary].
OutputLayer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class BlockwiseConfig:
    # The verifier's.
    width: int
    feed_forward_width: int
    # How many heads it has, which is the longest draft.
    block_size: int

    def __post_init__(self) -> None:
        if min(asdict(self).values()) < 1:
            raise ValueError("every size must be 1 or more")


class BlockwiseHeads(nn.Module):
    def __init__(self, config: BlockwiseConfig) -> None:
        super().__init__()
        self.config = config
        self.up = nn.Linear(config.width, config.feed_forward_width)
        self.down = nn.Linear(config.feed_forward_width, config.block_size * config.width)

    def forward(self, states: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, block size, width]."""
        hidden = F.relu(self.up(states))
        return states[:, None] + self.down(hidden).unflatten(1, (self.config.block_size, -1))


def _guesses(
    heads: BlockwiseHeads, verifier: EncoderDecoder, states: Tensor, depth: int
) -> tuple[Tensor, Tensor]:
    """From each row's last state, [rows, width]: tokens and their confidence, [rows, depth] each.

    As in the paper, the guesses ignore the logit rules.
    """
    ahead = heads(states.float())[:, :depth].to(verifier.dtype)
    confidence, tokens = top_k(verifier.logits(ahead.flatten(0, 1).contiguous()), 1, True)
    return tokens.view(ahead.shape[:2]), confidence.view(ahead.shape[:2])


class BlockwiseDrafter(Proposer):
    """Reads the rows' states directly, which on a CPU is quicker than keeping `Histories`."""

    def __init__(self, heads: BlockwiseHeads, verifier: EncoderDecoder) -> None:
        self._heads, self._verifier = heads, verifier

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        blocks = {row: row.empty_block() for row in rows}
        # Before its first pass, a row has no state.
        if ready := [row for row in rows if len(row.tokens) > 1]:
            states = torch.cat([row.last_states(1) for row in ready])
            guesses = _guesses(self._heads, self._verifier, states, max(row.limit for row in ready))
            for row, *own in zip(ready, *(part.tolist() for part in guesses), strict=True):
                for parent, (token, confidence) in enumerate(zip(*own, strict=True)):
                    blocks[row].add(token, parent, blocks[row].path_probs[-1] * confidence)
        return list(blocks.values())


class RecordedBlockwise(TensorProposer):
    """The same in a graph."""

    def __init__(self, heads: BlockwiseHeads, verifier: EncoderDecoder, graphs: Graphs) -> None:
        self._heads, self._verifier, self._graphs = heads, verifier, graphs

    @property
    def stores(self) -> tuple:
        return (self._heads,)

    def most_tokens(self, row: Row) -> int:
        return row.limit if len(row.tokens) > 1 else 0

    def prepare(self, rows: Sequence[Row], histories: Histories) -> tuple:
        return (RowTensors.of(rows, self._graphs, self._heads.config.block_size),)

    def draft(self, histories: Histories, rows: RowTensors, *_: Any) -> PaddedDraft:
        last = histories.states[rows.slots].take_along_dim(rows.lengths[:, None, None] - 1, dim=1)
        return PaddedDraft.chains(*_guesses(self._heads, self._verifier, last[:, 0], rows.depth))


def heads_loss(
    heads: BlockwiseHeads, output: OutputLayer, states: Tensor, answers: Tensor, place_decay: float
) -> tuple[Tensor, int]:
    """The summed cross-entropy, and the number of tokens in it.

    states: [tokens, width], each the one that chose its token. answers: from `tokens_ahead`.
    Each position trains the first head, and each next one `place_decay` times as often.
    """
    shares = place_decay ** torch.arange(heads.config.block_size, device=states.device)
    is_trained = (torch.rand(len(states), 1, device=states.device) < shares) & (answers >= 0)
    log_probs = output(heads(states)[is_trained]).log_softmax(dim=1)
    return -log_probs.gather(1, answers[is_trained][:, None]).float().sum(), len(log_probs)


def tokens_ahead(targets: Sequence[Tensor], block_size: int) -> Tensor:
    """[tokens, block size]: the tokens that follow each one in its target, and -1 past the end."""
    padded = (F.pad(target[1:], (0, block_size), value=-1) for target in targets)
    return torch.cat([own.unfold(0, block_size, 1) for own in padded])


def count_passes(
    heads: BlockwiseHeads, output: OutputLayer, states: Tensor, answers: Tensor
) -> int:
    """How many passes strict decoding with the full block takes, if the targets are its outputs."""
    guesses = torch.stack([output(head).argmax(dim=1) for head in heads(states).unbind(1)], dim=1)
    are_right, are_ahead = (guesses == answers).tolist(), (answers >= 0).sum(dim=1).tolist()
    passes, newest = 0, -1
    while newest + 1 < len(states):
        # A target's last token has no answers, so the next pass starts the next target afresh.
        accepted = sum(takewhile(bool, are_right[newest])) if newest >= 0 else 0
        has_ended = accepted and not are_ahead[newest + accepted]
        newest += accepted + (not has_ended)
        passes += 1
    return passes


@dataclass(frozen=True)
class BlockwiseRecord:
    """What a fairseq-train checkpoint says of its heads, in the setting `BLOCKWISE_SETTING`."""

    config: BlockwiseConfig
    verifier: VerifierIdentity

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str, name: str) -> "BlockwiseRecord":
        with failing_as(f"the settings of {name} are damaged", KeyError, TypeError, ValueError):
            record = json.loads(text)
            check_format(name, "Blockwise", record["format_version"], FORMAT_VERSION)
            config = BlockwiseConfig(**record["config"])
            return cls(config, VerifierIdentity.from_json(record["verifier"]))


class StoredBlockwise:
    def __init__(self, stored: StoredModel) -> None:
        self._stored = stored
        self.record = BlockwiseRecord.from_json(stored.settings[BLOCKWISE_SETTING], stored.name)

    def describe(self) -> Description:
        size = self.record.config.block_size
        return Description(self._stored.name, self._load, max_block_size=size, reads_states=True)

    def _load(self, verifier: EncoderDecoder) -> NewProposer:
        stored, make = self._stored, partial(BlockwiseHeads, self.record.config)
        tensors = {
            key.removeprefix(PREFIX): stored.detached(t) for key, t in stored.weights.items()
        }
        with failing_as(f"the weights of {stored.name} do not fit its settings", RuntimeError):
            heads = build_small_model(make, tensors, verifier.backend)
        return lambda workspace: (
            RecordedBlockwise(heads, verifier, workspace.graphs)
            if workspace.graphs.records
            else BlockwiseDrafter(heads, verifier)
        )
