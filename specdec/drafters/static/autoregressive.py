"""A smaller model's greedy chain. It goes without the logit rules, which the verifier applies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.model.graphs import Graphs, bucket, to_device
from specdec.model.static import Extent, StaticCache, StaticPass, every_slot
from specdec.model.transformer import EncoderDecoder

# A graph cannot stop at a doubtful token, so where the block size adapts, the chain is this long.
_USUAL_LENGTH = 3


@dataclass
class _State:
    cache: StaticCache
    graphs: Graphs


class StaticAutoregressiveDrafter:
    def __init__(self, model: EncoderDecoder) -> None:
        self._model = model

    def start(self, state: _State | None, rows: Sequence[SourceRow]) -> _State:
        model, encoder = self._model, self._model.config.encoder
        if state is None:
            cache = StaticCache(model.config.decoder, model.dtype, model.device)
            state = _State(cache, Graphs(model.device))
        last = encoder.vocab_size - 1
        sources = [[min(t, last) for t in row.tokens[: encoder.max_positions]] for row in rows]
        model.start(state.cache, [row.slot for row in rows], sources)
        return state

    def draft(self, state: _State, rows: Sequence[OutputRow]) -> Draft:
        count = max(min(r.limit, _USUAL_LENGTH) if r.min_confidence else r.limit for r in rows)
        if not count:
            return Draft.from_lists([[] for _ in rows])
        # The host never sees the drafts, so the kept tokens are read again.
        cache, device, slots = state.cache, self._model.device, [row.slot for row in rows]
        unread = {row.slot: row.tokens[cache.lengths[row.slot] :] for row in rows}
        window = bucket(max(map(len, unread.values())))
        extent = cache.extent(slots, window + count)
        described = {
            slot: [cache.lengths[slot], cache.source_lengths[slot], len(tokens), *tokens]
            + [0] * (window - len(tokens))
            for slot, tokens in unread.items()
        }
        inputs = [to_device(every_slot(described), device)]
        function = partial(self._chains, cache)
        tokens, confidence = state.graphs.run(function, (extent, count), inputs, cache.stores)
        cache.lengths |= {row.slot: len(row.tokens) for row in rows}
        wanted = to_device(slots, device)
        return Draft(tokens[wanted], torch.full([len(rows)], count), confidence=confidence[wanted])

    def _chains(
        self, cache: StaticCache, extent: Extent, count: int, described: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Tokens and confidence, [slots, count] each."""
        model = self._model
        starts, source_lengths, unread = described[:, :3].unbind(1)
        tokens = described[:, 3:].clamp(max=model.config.decoder.vocab_size - 1)
        slots = torch.arange(len(tokens), device=tokens.device)
        drafted, confidence = [], []
        for _ in range(count):
            step = StaticPass.chain(extent, starts, source_lengths, tokens.shape[1])
            states = step.decode(model, cache, tokens)[slots, unread - 1]
            chance, token = model.logits(states).softmax(dim=1).max(dim=1)
            drafted.append(token)
            confidence.append(chance)
            tokens, starts, unread = token[:, None], starts + unread, torch.ones_like(unread)
        return torch.stack(drafted, dim=1), torch.stack(confidence, dim=1)
