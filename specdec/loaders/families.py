"""The Hugging Face model families: for each, a table of settings and weight names."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from specdec.model.config import AbsolutePositions, ModelConfig, RelativePositions, StackConfig
from specdec.model.layers import fairseq_sinusoids, marian_sinusoids

# Splits one of our parameter names into its stack, layer, module and kind.
IN_STACK = re.compile(r"(encoder|decoder)\.(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")


@dataclass(frozen=True)
class Family:
    title: str
    # Builds our config from transformers' config object.
    configure: Callable[[Any], ModelConfig]
    # Given "encoder" or "decoder", maps each of our modules to the checkpoint's modules that are
    # concatenated to make it. `{layer}` stands for the layer's number.
    names: Callable[[ModelConfig, str], Mapping[str, list[str]]]
    # How many rows of the position table come before position 0.
    position_offset: int = 0
    # Makes the position table where the checkpoint does not store it.
    sinusoids: Callable[[int, int], Tensor] | None = None
    # Whether a stored table may have grown past the config's length, as it does on a long input.
    grows_positions: bool = False
    output: str = "lm_head.weight"
    # Whether the decoder's two tables may be stored once, though the config calls them untied.
    may_tie_decoder_alone: bool = False
    # Whether a tied checkpoint may store an untrained output layer beside the real table.
    may_store_stale_output: bool = False


def _bart_like(
    config: Any,
    unpositioned_token: int | None = None,
    pre_norm: bool = False,
    vocab_sizes: tuple[int, int] | None = None,
    **settings: Any,
) -> ModelConfig:
    def stack(name: str, vocab_size: int) -> StackConfig:
        heads = getattr(config, f"{name}_attention_heads")
        layers, inner = getattr(config, f"{name}_layers"), getattr(config, f"{name}_ffn_dim")
        sizes = (vocab_size, layers, heads, config.d_model // heads, inner)
        positions = config.max_position_embeddings
        return StackConfig(*sizes, positions, pre_norm=pre_norm, final_norm=pre_norm)

    one_vocabulary = getattr(config, "share_encoder_decoder_embeddings", True)
    target_size = config.vocab_size if one_vocabulary else config.decoder_vocab_size
    source_size, target_size = vocab_sizes or (config.vocab_size, target_size)
    return ModelConfig(
        width=config.d_model,
        encoder=stack("encoder", source_size),
        decoder=stack("decoder", target_size),
        positions=AbsolutePositions(unpositioned_token),
        activation=config.activation_function,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
        output_bias=True,
        **settings,
    )


def bart_names(config: ModelConfig, stack: str) -> dict[str, list[str]]:
    layer = stack + ".layers.{layer}."
    return {
        "positions": [f"{stack}.embed_positions"],
        "embedding_norm": [f"{stack}.layernorm_embedding"],
        "self_attention.qkv": [f"{layer}self_attn.{part}_proj" for part in "qkv"],
        "self_attention.out": [f"{layer}self_attn.out_proj"],
        "self_attention_norm": [f"{layer}self_attn_layer_norm"],
        "cross_attention.query": [f"{layer}encoder_attn.q_proj"],
        "cross_attention.key_value": [f"{layer}encoder_attn.{part}_proj" for part in "kv"],
        "cross_attention.out": [f"{layer}encoder_attn.out_proj"],
        "cross_attention_norm": [f"{layer}encoder_attn_layer_norm"],
        "feed_forward.up": [f"{layer}fc1"],
        "feed_forward.down": [f"{layer}fc2"],
        "feed_forward_norm": [f"{layer}final_layer_norm"],
        "final_norm": [f"{stack}.layer_norm"],
    }


def _t5(config: Any, scales_outputs: bool, bias_by_layer: bool = False) -> ModelConfig:
    def stack(layers: int) -> StackConfig:
        sizes = (config.vocab_size, layers, config.num_heads, config.d_kv, config.d_ff)
        return StackConfig(*sizes, pre_norm=True, final_norm=True)

    return ModelConfig(
        width=config.d_model,
        encoder=stack(config.num_layers),
        decoder=stack(config.num_decoder_layers),
        positions=RelativePositions(
            config.relative_attention_num_buckets,
            config.relative_attention_max_distance,
            bias_by_layer,
        ),
        activation=config.dense_act_fn,
        gated=config.is_gated_act,
        scaled_attention=False,
        bias=False,
        norm="rms",
        norm_epsilon=config.layer_norm_epsilon,
        output_scale=config.d_model**-0.5 if scales_outputs else 1.0,
    )


def _umt5_scales_outputs(config: Any) -> bool:
    """Older versions of transformers go by whether the tables are tied."""
    return getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)


def _t5_names(config: ModelConfig, stack: str) -> dict[str, list[str]]:
    own, cross, last = (f"{stack}.block.{{layer}}.layer.{number}." for number in range(3))
    dense = last if stack == "decoder" else cross
    ups = ["wi_0", "wi_1"] if config.gated else ["wi"]
    assert isinstance(config.positions, RelativePositions)
    tables = range(getattr(config, stack).layers if config.positions.by_layer else 1)
    bias = f"{own}SelfAttention.relative_attention_bias"
    return {
        "relative_bias": [bias.format(layer=layer) for layer in tables],
        "self_attention.qkv": [f"{own}SelfAttention.{part}" for part in "qkv"],
        "self_attention.out": [f"{own}SelfAttention.o"],
        "self_attention_norm": [f"{own}layer_norm"],
        "cross_attention.query": [f"{cross}EncDecAttention.q"],
        "cross_attention.key_value": [f"{cross}EncDecAttention.{part}" for part in "kv"],
        "cross_attention.out": [f"{cross}EncDecAttention.o"],
        "cross_attention_norm": [f"{cross}layer_norm"],
        "feed_forward.up": [f"{dense}DenseReluDense.{up}" for up in ups],
        "feed_forward.down": [f"{dense}DenseReluDense.wo"],
        "feed_forward_norm": [f"{dense}layer_norm"],
        "final_norm": [f"{stack}.final_layer_norm"],
    }


# The keys are the values of `model_type` in config.json.
FAMILIES = {
    "bart": Family(
        "BART",
        lambda config: _bart_like(config, embedding_norm=True),
        bart_names,
        position_offset=2,
    ),
    "fsmt": Family(
        "FSMT",
        lambda config: _bart_like(
            config, config.pad_token_id, vocab_sizes=(config.src_vocab_size, config.tgt_vocab_size)
        ),
        bart_names,
        position_offset=2,
        sinusoids=fairseq_sinusoids,
        grows_positions=True,
        output="decoder.output_projection.weight",
        may_tie_decoder_alone=True,
    ),
    "m2m_100": Family(
        "M2M-100/NLLB",
        lambda config: _bart_like(config, config.pad_token_id, pre_norm=True),
        bart_names,
        position_offset=2,
        sinusoids=fairseq_sinusoids,
    ),
    # Until 2024, transformers' converter saved the random output layer that Marian started with.
    "marian": Family(
        "Marian", _bart_like, bart_names, sinusoids=marian_sinusoids, may_store_stale_output=True
    ),
    "mbart": Family(
        "mBART",
        lambda config: _bart_like(config, embedding_norm=True, pre_norm=True),
        bart_names,
        position_offset=2,
    ),
    "mt5": Family("mT5", lambda config: _t5(config, scales_outputs=False), _t5_names),
    "pegasus": Family(
        "Pegasus",
        lambda config: _bart_like(config, pre_norm=True),
        bart_names,
        sinusoids=marian_sinusoids,
    ),
    "t5": Family("T5/Flan-T5", lambda config: _t5(config, config.scale_decoder_outputs), _t5_names),
    "umt5": Family(
        "umT5",
        lambda config: _t5(config, _umt5_scales_outputs(config), bias_by_layer=True),
        _t5_names,
    ),
}
