"""The independent drafter in C: PyTorch encodes the sources, and one call drafts (drafter.h)."""

from collections.abc import Sequence
from typing import Any

from specdec.decoding.drafting import Proposer, Row
from specdec.drafters.independent.model import MASK_TOKEN, EncodedSources
from specdec.drafters.native import NativeDrafts
from specdec.kernels.bindings import Pointer, array_of, buffer, integers, struct
from specdec.model.blocks import Block, to_device
from specdec.model.native import decoder_fields
from specdec.model.native_cache import store_list


class NativeIndependentDrafter(Proposer):
    """The same drafts from one call to the C code."""

    def __init__(self, model: Any, weights: Pointer) -> None:
        self._model, self._weights = model, weights
        self._drafts = NativeDrafts(model.output.library.draft_independent)
        # Each slot's source, and the sources' encodings. Equal sources are encoded once.
        self._sources: dict[int, tuple[int, ...]] = {}
        self._encoded: dict[tuple[int, ...], EncodedSources] = {}

    def start(self, rows: Sequence[Row]) -> None:
        model, longest = self._model, self._model.config.model.encoder.max_positions
        self._sources |= {row.slot: tuple(row.request.source[:longest]) for row in rows}
        in_use = dict.fromkeys(self._sources.values())
        self._encoded = {source: self._encoded[source] for source in in_use.keys() & self._encoded}
        if new := [source for source in in_use if source not in self._encoded]:
            tokens = to_device([token for source in new for token in source], model.device)
            encoded = model.encode(tokens, [len(source) for source in new])
            self._encoded |= {source: encoded.select([row]) for row, source in enumerate(new)}

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        fitting = [row for row in rows if self._model.mask_count(row.tokens)]
        blocks = iter(self._draft(fitting) if fitting else ())
        return [next(blocks) if row in fitting else row.empty_block() for row in rows]

    def _draft(self, rows: list[Row]) -> list[Block]:
        sources = [self._encoded[self._sources[row.slot]] for row in rows]
        return self._drafts.blocks(
            rows,
            self._weights,
            store_list(each.attended[:, 0] for each in sources),
            array_of("FloatBuffer", [buffer(each.copied) for each in sources]),
            integers([row.request.settings.allows_trees for row in rows]),
        )


def weights_struct(model: Any) -> Pointer:
    decoder = model.decoder
    queries = model.copy_query and model.copy_query(decoder.positions.weight).contiguous()
    return struct(
        "Independent",
        decoder=decoder_fields(
            decoder, decoder.runner, model.output, model.config.model.output_scale
        ),
        distances=buffer(model.distances and model.distances.weight),
        copy_queries=buffer(queries),
        mask_token=MASK_TOKEN,
        block_size=model.config.block_size,
        start=buffer(model.start and model.start.weight),
    )
