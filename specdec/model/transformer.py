"""The encoder-decoder."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from specdec.model.backend import Backend
from specdec.model.blocks import Block, Ragged, tokens_and_positions
from specdec.model.cache import KVCache
from specdec.model.config import AbsolutePositions, ModelConfig
from specdec.model.layers import Context, Layer, RelativeBias, make_norm, run_layers
from specdec.model.native import NativeModel, check_input
from specdec.model.passes import Pass
from specdec.model.runners import LayerRunner, NativeRunner, TorchRunner

# A CPU is at full speed with this many tokens. More only add padding and page faults.
_CPU_ENCODER_TOKENS = 1024


class Stack(nn.Module):
    """Embeddings and layers: the encoder, or the decoder."""

    def __init__(self, config: ModelConfig, is_decoder: bool) -> None:
        super().__init__()
        size = config.decoder if is_decoder else config.encoder
        self.embedding_scale, self._scale = config.embedding_scale, _factor(config.embedding_scale)
        self.embedding = nn.Embedding(size.vocab_size, config.width)
        self.positions: nn.Embedding | None = None
        self.relative_bias: RelativeBias | None = None
        self.unpositioned_token = None
        if isinstance(config.positions, AbsolutePositions):
            assert size.max_positions
            self.positions = nn.Embedding(size.max_positions, config.width)
            self.unpositioned_token = config.positions.unpositioned_token
        else:
            self.relative_bias = RelativeBias(config.positions, size, causal=is_decoder)
        self.embedding_norm = make_norm(config) if config.embedding_norm else nn.Identity()
        self.layers = nn.ModuleList(Layer(config, size, is_decoder) for _ in range(size.layers))
        self.final_norm = make_norm(config) if size.final_norm else nn.Identity()
        # Loading replaces it with the backend's. This one serves training.
        self.runner: LayerRunner = TorchRunner(self.layers, self.final_norm, None)

    @property
    def dtype(self) -> torch.dtype:
        """That of its states."""
        stored = self.embedding.weight.dtype
        return stored if stored.is_floating_point else torch.float32

    def bias_by_offset(self) -> Tensor | None:
        return self.relative_bias.by_offset() if self.relative_bias else None

    def forward(self, tokens: Tensor, positions: Tensor, context: Context) -> Tensor:
        """[tokens] ids at [tokens] positions -> [tokens, width]."""
        return self.final_norm(run_layers(self.layers, self.embed(tokens, positions), context))

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        states = self.embedding(tokens)
        if self._scale is not None:
            states = states * self._scale
        if self.positions is not None:
            signal = self.positions(positions)
            if self.unpositioned_token is not None:
                signal = signal * (tokens != self.unpositioned_token)[:, None]
            states = states + signal
        return self.embedding_norm(states)


class EncoderDecoder(nn.Module):
    """Holds weights only. The state of decoding is in a `KVCache`, which the caller owns."""

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.encoder = Stack(config, is_decoder=False)
        self.decoder = Stack(config, is_decoder=True)
        self.output = nn.Linear(config.width, config.decoder.vocab_size, config.output_bias)
        self._scale = _factor(config.output_scale)

    @cached_property
    def device(self) -> torch.device:
        return self.decoder.embedding.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.dtype

    @cached_property
    def native(self) -> NativeModel | None:
        """The loaded model for the C code, if that runs it."""
        if not isinstance(self.decoder.runner, NativeRunner):
            return None
        return NativeModel(self.encoder, self.decoder, self.output, self.config.output_scale)

    @property
    def token_bytes(self) -> int:
        """What its cache holds for each token of a source or an output."""
        return self.config.decoder.cached_values * self.dtype.itemsize

    def new_cache(self) -> KVCache:
        return self.decoder.runner.new_cache(self.config.decoder, self.dtype, self.device)

    def encode(self, sources: Sequence[Sequence[int]]) -> Tensor:
        """The sources' encoder states, end to end: [tokens, width]."""
        lengths = [len(source) for source in sources]
        layout = Ragged(lengths, self.device)
        tokens = torch.tensor([token for source in sources for token in source], device=self.device)
        positions = layout.columns
        if self.encoder.unpositioned_token is not None:
            counted = layout.pad(tokens != self.encoder.unpositioned_token).cumsum(1)
            positions = (layout.unpad(counted) - 1).clamp(min=0)
        states = self.encoder.embed(tokens, positions)
        return self.encoder.runner.bidirectional(states, lengths).to(self.dtype)

    def start(
        self, cache: KVCache, slots: Sequence[int], sources: Sequence[Sequence[int]]
    ) -> Sequence[Tensor]:
        """Encode sources into these slots. Returns each one's states, [source length, width].

        A source that the cache holds, or that comes twice, is not encoded again.
        """
        cache.open(slots, [len(source) for source in sources])
        wanted = dict(zip(slots, map(tuple, sources), strict=True))
        held = {source: slot for slot, (source, _) in cache.encoded.items()}
        cache.share_sources({slot: held[s] for slot, s in wanted.items() if s in held})
        new = {source: slot for slot, source in wanted.items() if source not in held}
        at_once = len(sources)
        if self.device.type == "cpu":
            at_once = max(_CPU_ENCODER_TOKENS // max(map(len, sources)), 1)
        for first in range(0, len(new), at_once):
            group = slice(first, first + at_once)
            self._start_together(cache, list(new.values())[group], list(new)[group])
        cache.share_sources({slot: new[s] for slot, s in wanted.items() if s in new})
        return [cache.encoded[slot][1] for slot in slots]

    def _start_together(
        self, cache: KVCache, slots: Sequence[int], sources: Sequence[tuple[int, ...]]
    ) -> None:
        lengths = [len(source) for source in sources]
        if native := self.native:
            for source in sources:
                check_input(source, len(source), self.config.encoder)
            given = None if native.encoder else self.encode(sources).contiguous()
            states = native.encode(cache, slots, sources, given)
        else:
            states = self.encode(sources)
            for index, layer in enumerate(self.decoder.layers):
                assert isinstance(layer, Layer)
                memory = layer.cross_attention.project_source(states)
                cache.store_sources(index, slots, lengths, memory)
        for slot, source, own_states in zip(slots, sources, states.split(lengths), strict=True):
            cache.encoded[slot] = source, own_states

    def decode(self, cache: KVCache, blocks: Sequence[Block]) -> Tensor:
        """One pass. Returns the blocks' states end to end, [tokens, width].

        The new keys and values count only once `cache.keep` has committed them.
        """
        states = self.decoder.embed(*tokens_and_positions(blocks, cache.lengths, self.device))
        return self.decoder.runner.decode(states, cache, blocks)

    def run_pass(self, cache: KVCache, inputs: Pass, tokens: Tensor) -> Tensor:
        """The same in PyTorch, from [rows, longest] tokens that are on the device."""
        runner, positions = self.decoder.runner, inputs.layout.unpad(inputs.positions)
        assert isinstance(runner, TorchRunner)
        if limit := self.config.decoder.max_positions:  # only padding goes past it
            positions = positions.clamp(max=limit - 1)
        return runner.run(self.decoder.embed(inputs.layout.unpad(tokens), positions), cache, inputs)

    def logits(self, states: Tensor) -> Tensor:
        """[tokens, width] -> float32 [tokens, vocabulary]."""
        return self.output(states if self._scale is None else states * self._scale).float()


def _factor(scale: float) -> Tensor | None:
    """As a tensor, since PyTorch takes longer to convert a Python number than to multiply by it."""
    return None if scale == 1 else torch.tensor(scale, dtype=torch.float32, device="cpu")
