"""A model as the C code reads it: see kernels/csrc/model.h."""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from specdec.errors import SpecDecError
from specdec.kernels.bindings import Decoder, Embedding, Encoder, Matrix, Pass, call
from specdec.model.cache import KVCache
from specdec.model.config import StackConfig
from specdec.model.runners import NativeRunner


class NativeModel:
    """It points into the modules that it is made from, so those must outlive it."""

    def __init__(self, encoder: Any, decoder: Any, output: Any, output_scale: float) -> None:
        """`encoder` and `decoder` are `Stack`s. The encoder may be one that PyTorch runs."""
        self.library = output.library
        self._key_values = key_value_matrices(decoder.layers)
        self.decoder = Decoder(
            Embedding.of(decoder),
            decoder.runner.address,
            ctypes.addressof(self._key_values),
            output.matrix,
            output_scale,
        )
        # For each weight of the decoder.
        self.weight_bytes = (4, 2, 1)[decoder.layers[0].feed_forward.up.matrix.storage]
        self.encoder = None
        if isinstance(encoder.runner, NativeRunner):
            self.encoder = Encoder(Embedding.of(encoder), encoder.runner.address)

    def balanced_tokens(self, threads: int) -> int:
        """About how many tokens make a pass's arithmetic take as long as reading its weights.

        A thread is taken to do one vector instruction in the time that memory gives eight bytes.
        """
        lanes = self.library.panel_width() // 2
        # In int8, an instruction does four products a lane with VNNI, and two do two without it.
        products = lanes * (4 if self.weight_bytes == 1 and self.library.group_size() == 4 else 1)
        return threads * self.weight_bytes * products // 8

    def encode(
        self,
        cache: KVCache,
        slots: Sequence[int],
        sources: Sequence[Sequence[int]],
        states: Tensor | None = None,
    ) -> Tensor:
        """Store the sources' keys and values, and return their states: [tokens, width].

        If PyTorch runs the encoder, it gives the states.
        """
        tokens = array("q", chain.from_iterable(sources))
        if states is None:
            states = torch.empty(len(tokens), self.decoder.embedding.width, dtype=torch.float32)
        inputs = source_pass(cache, slots, map(len, sources))
        given = tokens.buffer_info()[0], states.data_ptr()
        call(self.library.encode, self.encoder, self.decoder, inputs, *given)
        return states


def check_input(tokens: Sequence[int], length: int, stack: StackConfig) -> None:
    """Refuse what would make the C code read outside the stack's embedding tables."""
    if min(tokens) < 0 or max(tokens) >= stack.vocab_size:
        token = next(token for token in tokens if not 0 <= token < stack.vocab_size)
        raise SpecDecError(f"the token id {token} is not among the model's {stack.vocab_size}")
    if length > (stack.max_positions or length):
        raise SpecDecError(
            f"{length} tokens go past the model's last position, {stack.max_positions}"
        )


def key_value_matrices(layers: Sequence[Any]) -> ctypes.Array[Matrix]:
    return (Matrix * len(layers))(*(layer.cross_attention.key_value.matrix for layer in layers))


def source_pass(cache: KVCache, slots: Sequence[int], lengths: Iterable[int]) -> Pass:
    """A pass over sources, end to end, whose keys and values go into these slots."""
    rows, first = array("q"), 0
    for slot, length in zip(slots, lengths, strict=True):
        rows.extend((first, length, slot, 0, 0))
        first += length
    inputs = Pass(rows.buffer_info()[0], len(slots), source=cache.native_stores().source)
    inputs.kept = rows  # the pass points into them
    return inputs
