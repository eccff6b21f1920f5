"""A model as the C code reads it: see kernels/csrc/model.h."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from specdec.errors import SpecDecError
from specdec.kernels.bindings import (
    Buffer,
    C,
    Fields,
    array_of,
    buffer,
    call,
    ffi,
    integers,
    stored,
    struct,
    zeros,
)
from specdec.model.config import StackConfig
from specdec.model.native_cache import NativeCache
from specdec.model.runners import NativeRunner, norm_fields, sequence_list


class NativeModel:
    def __init__(self, encoder: Any, decoder: Any, output: Any, output_scale: float) -> None:
        """`encoder` and `decoder` are `Stack`s. The encoder may be one that PyTorch runs."""
        self.library = output.library
        self._key_values = key_value_matrices(decoder.layers)
        self.decoder = struct(
            "Decoder", **decoder_fields(decoder, decoder.runner, output, output_scale)
        )
        # For each weight of the decoder.
        self.weight_bytes = decoder.layers[0].feed_forward.up.weight_dtype.itemsize
        # For each of the cache's values.
        self.cache_bytes = decoder.runner.cache_dtype.itemsize
        self.encoder = ffi.NULL
        if isinstance(encoder.runner, NativeRunner):
            self.encoder = struct(
                "Encoder", embedding=embedding_fields(encoder), stack=encoder.runner.stack
            )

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
        cache: NativeCache,
        slots: Sequence[int],
        sources: Sequence[Sequence[int]],
        states: Tensor | None = None,
    ) -> Tensor:
        """Store the sources' keys and values, and return their states: [tokens, width].

        If PyTorch runs the encoder, it gives the states.
        """
        tokens = integers(list(chain.from_iterable(sources)))
        if states is None:
            states = torch.empty(tokens.length, self.decoder.embedding.width, dtype=torch.float32)
        sequences = sequence_list(list(map(len, sources)), [{"slot": slot} for slot in slots])
        weights = self.encoder, self.decoder.stack, self._key_values
        call(self.library.encode, *weights, cache.native(), sequences, tokens, buffer(states))
        return states

    def log_probs(self, states: Tensor, tokens: list[int]) -> list[float]:
        """Of each token, after its row of the decoder's [tokens, width] states."""
        found = zeros("float", len(tokens))
        call(self.library.score_tokens, self.decoder, buffer(states), integers(tokens), found)
        return list(found.data)


def check_input(tokens: Sequence[int], length: int, stack: StackConfig) -> None:
    """Refuse what lies outside the stack's embedding tables, in words that a user can act on."""
    if min(tokens) < 0 or max(tokens) >= stack.vocab_size:
        token = next(token for token in tokens if not 0 <= token < stack.vocab_size)
        raise SpecDecError(f"the token id {token} is not among the model's {stack.vocab_size}")
    if length > (stack.max_positions or length):
        raise SpecDecError(
            f"{length} tokens go past the model's last position, {stack.max_positions}"
        )


def embedding_fields(stack: Any) -> Fields:
    table, positions = stack.embedding.weight, stack.positions and stack.positions.weight
    unpositioned = stack.unpositioned_token
    return {
        "table": stored(table),
        "row_scales": buffer(getattr(stack.embedding, "scales", None)),
        "positions": buffer(positions),
        "vocabulary": len(table),
        "width": table.shape[1],
        "max_positions": 0 if positions is None else len(positions),
        "unpositioned_token": C.NO_TOKEN if unpositioned is None else unpositioned,
        "scale": stack.embedding_scale,
        "norm": norm_fields(stack.embedding_norm),
    }


def decoder_fields(stack: Any, runner: NativeRunner, output: Any, output_scale: float) -> Fields:
    """The embeddings of `stack`, the layers of `runner`, and the output layer."""
    return {
        "embedding": embedding_fields(stack),
        "stack": runner.stack,
        "output": output.matrix,
        "output_scale": output_scale,
    }


def key_value_matrices(layers: Sequence[Any]) -> Buffer:
    return array_of("Matrix", [layer.cross_attention.key_value.matrix for layer in layers])
