"""The frozen verifier, as far as training needs it. It is no part of the model being trained."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.engine.drafters import target_ids
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint
from specdec.model.attached import AttachedModel
from specdec.model.blocks import Block
from specdec.model.transformer import EncoderDecoder
from specdec.training.attached.batches import Batch, Example

# Glosses never change, and cost a fifth of an update. This many tokens' take about 200 MB.
_MOST_REMEMBERED_TOKENS = 2_000_000


class Teacher:
    def __init__(self, checkpoint: AnyCheckpoint, start_token: int) -> None:
        self.checkpoint, self._start_token = checkpoint, start_token
        self.identity = VerifierIdentity.of(checkpoint)
        shape = torch.Size([checkpoint.config.decoder.vocab_size, checkpoint.config.width])
        self.embedding = checkpoint.weights()("decoder.embedding.weight", shape).float()
        ids = target_ids(checkpoint)
        self._target_ids = None if ids is None else torch.tensor(ids)
        # Loaded only if some states are not stored.
        self._verifier: EncoderDecoder | None = None

    def in_output_ids(self, source: Tensor) -> Tensor:
        return source if self._target_ids is None else self._target_ids.to(source.device)[source]

    def batch(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], states: Sequence[Tensor] | None
    ) -> Batch:
        """`states` holds each example's [source and target tokens, width], if they are stored."""
        self.embedding = self.embedding.to(sources[0].device)
        examples = zip(sources, targets, states or self._computed(sources, targets), strict=True)
        return Batch.of(
            [
                Example(self.in_output_ids(source), own[: len(source)], target, own[len(source) :])
                for source, target, own in examples
            ]
        )

    @torch.no_grad()
    def _computed(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
        device = sources[0].device
        if self._verifier is None or self._verifier.device != device:
            self._verifier = self.checkpoint.load_model(torch.float32, device)
        cache, slots = self._verifier.new_cache(), range(len(sources))
        blocks = [
            Block.chain(slot, [self._start_token, *target[:-1].tolist()])
            for slot, target in enumerate(targets)
        ]
        with torch.autocast(device.type, enabled=False):
            encoded = self._verifier.start(cache, slots, [source.tolist() for source in sources])
            decoded = self._verifier.decode(cache, blocks).split([len(t) for t in targets])
        return [torch.cat(states) for states in zip(encoded, decoded, strict=True)]


class Glossary:
    """A drafter's glosses for batches, remembered for as many as fit."""

    def __init__(self) -> None:
        self._table: Tensor | None = None
        self._known: dict[bytes, tuple[Tensor, Tensor]] = {}
        self._tokens = 0

    @torch.no_grad()
    def glosses(
        self, model: AttachedModel, embedding: Tensor, sources: Sequence[Tensor], batch: Batch
    ) -> tuple[Tensor, Tensor]:
        device, key = embedding.device, torch.cat([*sources]).cpu().int().numpy().tobytes()
        if key in self._known:
            scores, tokens = self._known[key]
            return scores.to(device), tokens.to(device)
        with torch.autocast(device.type, enabled=False):
            if self._table is None:
                self._table = model.gloss_table(embedding)
            times_table = partial(F.linear, weight=self._table)
            scores, tokens = model.glosses(times_table, batch.encoder_states)
        if self._tokens < _MOST_REMEMBERED_TOKENS:
            self._known[key] = scores.cpu(), tokens.cpu()
            self._tokens += len(tokens)
        return scores, tokens
