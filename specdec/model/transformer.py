"""The encoder-decoder."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from specdec.kernels.linear import ScaledEmbedding
from specdec.model.attention import TreeMask
from specdec.model.backend import Backend
from specdec.model.blocks import Block, Ragged, to_device, tokens_and_positions
from specdec.model.cache import KVCache, TensorCache
from specdec.model.config import AbsolutePositions, ModelConfig
from specdec.model.layers import Layer, RelativeBias, make_norm, project_sources
from specdec.model.native import NativeModel, check_input
from specdec.model.native_cache import NativeCache
from specdec.model.passes import Pass, Sources, source_groups
from specdec.model.recording import Graphs
from specdec.model.runners import LayerRunner, NativeRunner, TorchRunner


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
        is_scaled = isinstance(self.embedding, ScaledEmbedding)
        return torch.float32 if is_scaled else self.embedding.weight.dtype

    def bias_by_offset(self) -> Tensor | None:
        return self.relative_bias.by_offset() if self.relative_bias else None

    def embed(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        """[tokens] ids -> [tokens, width]. Only absolute `positions` need to be given."""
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

    def new_cache(self, graphs: Graphs | None = None) -> KVCache:
        if isinstance(self.decoder.runner, NativeRunner):
            return self.decoder.runner.new_cache(self.config.decoder)
        return (graphs or self.unpadded).new_cache(self.config.decoder, self.dtype)

    @property
    def unpadded(self) -> Graphs:
        """A new one each time, as engines on the same weights must not share its inbox."""
        return Graphs(self.device, records=False)

    def encode(self, sources: Sequence[Sequence[int]]) -> Tensor:
        """The sources' encoder states, end to end: [tokens, width]."""
        tokens = to_device([token for source in sources for token in source], self.device)
        return self._encode(tokens, Ragged([len(source) for source in sources], self.device))

    def start(
        self,
        cache: KVCache,
        slots: Sequence[int],
        sources: Sequence[Sequence[int]],
        graphs: Graphs | None = None,
    ) -> Sequence[Tensor]:
        """Encode sources into these slots. Returns each one's states, [source length, width]."""
        wanted = dict(zip(slots, map(tuple, sources), strict=True))
        cache.load(wanted, partial(self._store, cache, graphs or self.unpadded))
        return [cache.encoded[slot][1] for slot in slots]

    def _store(
        self, cache: KVCache, graphs: Graphs, sources: Mapping[int, tuple[int, ...]]
    ) -> dict[int, Tensor]:
        by_slot: dict[int, Tensor] = {}
        if isinstance(cache, NativeCache):
            cache.make_room(sources)
        for slots, group in source_groups(sources, graphs, self.config.encoder.max_positions):
            own = [sources[slot] for slot in slots]
            if native := self.native:
                assert isinstance(cache, NativeCache)
                for source in own:
                    check_input(source, len(source), self.config.encoder)
                given = None if native.encoder else self.encode(own).contiguous()
                states = native.encode(cache, slots, own, given)
            else:
                states = graphs.copy_out(graphs.run("encode", self._read, cache, group))
            parts = zip(slots, own, states.split(group.sizes), strict=False)
            by_slot |= {slot: part[: len(source)] for slot, source, part in parts}
        return by_slot

    def _read(self, cache: TensorCache, sources: Sources) -> Tensor:
        layout = sources.layout
        states = self._encode(sources.tokens, layout)
        cache.store_sources(project_sources(self.decoder.layers, states), sources.slots, layout)
        return states

    def _encode(self, tokens: Tensor, layout: Ragged) -> Tensor:
        positions = None if self.encoder.positions is None else layout.columns
        if self.encoder.unpositioned_token is not None:
            counted = layout.pad(tokens != self.encoder.unpositioned_token).cumsum(1)
            positions = (layout.unpad(counted) - 1).clamp(min=0)
        states = self.encoder.embed(tokens, positions)
        return self.encoder.runner.bidirectional(states, layout).to(self.dtype)

    def decode(
        self, cache: KVCache, blocks: Sequence[Block], graphs: Graphs | None = None
    ) -> Tensor:
        """One pass. Returns the blocks' states end to end, [tokens, width].

        The new keys and values count only once `cache.keep` has committed them.
        """
        if isinstance(runner := self.decoder.runner, NativeRunner):
            assert isinstance(cache, NativeCache)
            states = self.decoder.embed(*tokens_and_positions(blocks, cache.lengths, self.device))
            return runner.decode(states, cache, blocks)
        assert isinstance(cache, TensorCache)
        graphs = graphs or self.unpadded
        inputs, tokens = graphs.send(Pass.of(blocks, cache))
        states = graphs.run("decode", self.run_pass, cache, inputs, tokens)
        if not graphs.records:
            return states
        size = tokens.shape[1]
        return torch.cat([states[b.slot * size :][: len(b.tokens)] for b in blocks])

    def run_pass(self, cache: TensorCache, inputs: Pass, tokens: Tensor) -> Tensor:
        """The same in PyTorch, from [rows, longest] tokens that are on the device."""
        runner, positions = self.decoder.runner, None
        assert isinstance(runner, TorchRunner)
        context = inputs.context(cache, runner.bias)
        mask = context.mask
        assert isinstance(mask, TreeMask)
        if limit := self.config.decoder.max_positions:  # only padding goes past it
            positions = mask.layout.unpad(mask.positions).clamp(max=limit - 1)
        states = self.decoder.embed(mask.layout.unpad(tokens), positions)
        return runner.run((states, None), context)

    def logits(self, states: Tensor) -> Tensor:
        """[tokens, width] -> float32 [tokens, vocabulary]."""
        return self.output(states if self._scale is None else states * self._scale).float()


def _factor(scale: float) -> Tensor | None:
    """As a tensor, since PyTorch takes longer to convert a Python number than to multiply by it."""
    return None if scale == 1 else torch.tensor(scale, dtype=torch.float32, device="cpu")
