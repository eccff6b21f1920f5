"""The attached drafter's network and the verifier's embeddings, packed for drafting."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from specdec.decoding.request import Request
from specdec.drafters.attached.model import AttachedModel
from specdec.model.backend import Backend


class AttachedWeights:
    def __init__(
        self,
        model: AttachedModel,
        embedding: nn.Module,
        backend: Backend,
        target_ids: Sequence[int] | None = None,
    ) -> None:
        """`embedding` is the verifier's. `target_ids` gives each source token's id in it."""
        table = embedding.weight
        assert isinstance(table, Tensor)
        self.model, self.embedding, self.device = model, table, backend.device
        self._target_ids = target_ids
        shortlist_table = model.shortlist_table(table)
        # A table in fewer bits has a scale for each row. Only the shortlist needs it, because
        # every other use layer-normalises the rows.
        if (scales := getattr(embedding, "scales", None)) is not None:
            shortlist_table *= scales[model.vocabulary, None]
        self.shortlist_logits = backend.rounded_linear(shortlist_table)
        del shortlist_table
        vectors = [model.output_vectors(table, part) for part in model.vocabulary.split(1024)]
        self.vocabulary_logits = backend.rounded_linear(torch.cat(vectors), model.vocabulary_bias)
        self.runner = backend.runner(list(model.layers), nn.Identity(), model.bias_by_offset())
        self.sinusoid_rates = model.sinusoid_rates()

    @cached_property
    def embedded(self) -> Tensor:
        """[the verifier's vocabulary, width]: `AttachedModel.embed` as a table, for the kernels."""
        tokens = torch.arange(len(self.embedding), device=self.device)
        return torch.cat([self.model.embed(self.embedding, part) for part in tokens.split(8192)])

    def source_of(self, request: Request) -> list[int]:
        last = len(self.embedding) - 1  # the encoder's table may be the larger
        return [min(token, last) for token in request.source_as(self._target_ids)]
