"""From a drafter's guesses to the blocks that a pass verifies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from specdec.decoding.drafting import Draft, OutputRow
from specdec.errors import SpecDecError
from specdec.model.blocks import Block

# Taken for each token of a drafter that states no confidence.
ASSUMED_CONFIDENCE = 0.8


@dataclass(frozen=True)
class Proposal:
    row: OutputRow
    # The row's newest token, then those of its draft tokens that are worth verifying.
    block: Block
    # For each of those draft tokens: the chance that it is kept, with all before it.
    chances: list[float]
    # By index in the block: the [vocabulary] distribution that the drafter drew the next token
    # from, whether or not that token has a place in the block.
    distributions: dict[int, Tensor]

    @classmethod
    def empty(cls, row: OutputRow) -> "Proposal":
        return cls(row, Block.chain(row.slot, row.tokens[-1:]), [], {})


def proposals_from(draft: Draft, rows: Sequence[OutputRow], vocab_size: int) -> list[Proposal]:
    check_shapes(draft, len(rows))
    longest = draft.tokens.shape[1]
    parents = _per_row(draft.parents, list(range(-1, longest - 1)), len(rows))
    confidence = _per_row(draft.confidence, [ASSUMED_CONFIDENCE] * longest, len(rows))
    guesses = zip(draft.tokens.tolist(), draft.lengths.tolist(), parents, confidence, strict=True)
    sampled = _sampled_from(draft, vocab_size) if rows[0].sampler else None
    proposals = []
    for index, (tokens, length, row_parents, row_confidence) in enumerate(guesses):
        tokens = tokens[: max(length, 0)]
        block, chances = _block(rows[index], tokens, row_parents, row_confidence, vocab_size)
        drawn = range(min(len(tokens), len(block.tokens)))
        stated = {} if sampled is None else {place: sampled[index, place] for place in drawn}
        proposals.append(Proposal(rows[index], block, chances, stated))
    return proposals


def with_forced_prefix(proposal: Proposal) -> Proposal:
    """While a row has a prefix to write, all the rest of that is its draft."""
    row = proposal.row
    rest = row.rules.forced_prefix[len(row.tokens) - 1 : row.rules.max_new_tokens - 1]
    if len(rest) < 2:
        return proposal
    whole = replace(row, limit=len(rest))
    parents = list(range(-1, len(rest)))
    return Proposal(row, *_block(whole, list(rest), parents, [1.0] * len(rest), max(rest) + 1), {})


def _block(
    row: OutputRow, tokens: list[int], parents: list[int], confidence: list[float], vocab_size: int
) -> tuple[Block, list[float]]:
    block, chances = Block.chain(row.slot, row.tokens[-1:]), []
    # Draft tokens that can take children: their index in the block, and the chance of being kept.
    open_ends = {-1: (0, 1.0)}
    for index, token in enumerate(tokens):
        if len(block.tokens) > row.limit:
            break
        if parents[index] not in open_ends or not 0 <= token < vocab_size:
            continue
        parent, chance = open_ends[parents[index]]
        chance *= min(1.0, max(0.0, confidence[index]))
        if chance < row.min_confidence:
            continue
        place = block.add(token, parent)
        chances.append(chance)
        if token not in row.rules.eos_tokens:
            open_ends[index] = (place, chance)
    return block, chances


def _sampled_from(draft: Draft, vocab_size: int) -> Tensor | None:
    """A tree is followed by plain draws from the verifier, so only a chain's count."""
    stated = draft.probabilities
    if stated is None or draft.parents is not None:
        return None
    if not (isinstance(stated, Tensor) and stated.shape == (*draft.tokens.shape, vocab_size)):
        raise SpecDecError(f"a Draft's probabilities must be a [rows, k, {vocab_size}] tensor")
    return stated


def _per_row(values: Tensor | None, default: list, rows: int) -> list[list]:
    return [default] * rows if values is None else values.tolist()


def check_shapes(draft: object, rows: int) -> None:
    if not isinstance(draft, Draft):
        raise SpecDecError(f"the drafter must return a specdec.Draft, not {type(draft).__name__}")
    tokens, lengths = draft.tokens, draft.lengths
    per_token = [part for part in (draft.parents, draft.confidence) if part is not None]
    if not (
        all(isinstance(part, Tensor) for part in (tokens, lengths, *per_token))
        and tokens.dim() == 2
        and tokens.shape[:1] == lengths.shape == (rows,)
        and all(part.shape == tokens.shape for part in per_token)
        and not (tokens.numel() and (tokens.is_floating_point() or lengths.is_floating_point()))
    ):
        raise SpecDecError(
            f"a Draft for {rows} rows holds integer tensors of [{rows}, k] tokens and [{rows}] "
            "lengths, and its parents and confidence have the shape of its tokens"
        )
