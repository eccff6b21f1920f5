"""A new attached drafter: what is read off the verifier and the data, and its first weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from specdec.loaders.opening import AnyCheckpoint
from specdec.model.attached import AttachedModel, Projection, token_vectors
from specdec.training.attached.batches import Batch

# The offers start out as likely as the whole vocabulary, with glosses in the order of their scores.
_FIRST_OFFER_BIAS, _FIRST_SCORE_WEIGHT = 5.0, 0.5


def count_written_tokens(pairs: Iterable[tuple[Tensor, Tensor]], size: int) -> Tensor:
    """[size]: how often each token is in an output, and could not be copied from its source."""
    counts = torch.zeros(size, dtype=torch.long)
    for source, target in pairs:
        written = target[~torch.isin(target, source)]
        counts.index_add_(0, written, torch.ones_like(written))
    return counts


@torch.no_grad()
def start_drafter(
    model: AttachedModel, verifier: AnyCheckpoint, embedding: Tensor, counts: Tensor, sample: Batch
) -> None:
    """`counts` is from `count_written_tokens`. `sample` is typical of the data."""
    _draw_weights(model)
    frequent = counts.argsort(descending=True, stable=True)[: model.config.vocabulary_size]
    model.vocabulary.copy_(frequent.sort().values)
    model.vocabulary_bias.copy_(counts[model.vocabulary].log1p() / 2 - 1)

    tokens = token_vectors(embedding, torch.cat([model.vocabulary, sample.target]))
    _standardize(model.encoder_input, sample.encoder_states)
    _standardize(model.decoder_input, sample.decoder_states)
    _standardize(model.token_input, tokens)
    model.token_output.load_state_dict(model.token_input.state_dict())

    model.lens.copy_(_lens(verifier, embedding, model.vocabulary))
    centred = sample.encoder_states[:1000] - model.encoder_input.mean
    model.lens /= (centred @ model.gloss_table(embedding).T).std().clamp(min=1e-12)


def _lens(verifier: AnyCheckpoint, embedding: Tensor, vocabulary: Tensor) -> Tensor:
    """Embeddings times this, times an encoder state, say which tokens that state stands for.

    A cross-attention layer that looked at one position only would add its state, through the value
    and output matrices, to the decoder's. This is the sum over the layers, up to the logits.
    """
    config, read = verifier.config, verifier.weights()
    width, stack = config.width, config.decoder
    inner = stack.heads * stack.head_width

    def weight(name: str, *shape: int) -> Tensor:
        return read(f"{name}.weight", torch.Size(shape)).float()

    lens = torch.zeros(width, width)
    for layer in range(stack.layers):
        name = f"decoder.layers.{layer}.cross_attention"
        values = weight(f"{name}.key_value", 2 * inner, width)[inner:]
        lens += weight(f"{name}.out", width, inner) @ values
    last_norm = f"layers.{stack.layers - 1}.feed_forward_norm"
    lens *= weight(f"decoder.{'final_norm' if stack.final_norm else last_norm}", width)[:, None]

    inputs = embedding[vocabulary].float()
    outputs = weight("output", stack.vocab_size, width)[vocabulary]
    if torch.equal(inputs, outputs):
        return lens
    # Decoding has only the input table at hand, so a separate output table is fitted to it.
    gram = inputs.T @ inputs
    ridge = 0.01 * gram.diagonal().mean() * torch.eye(width)
    return torch.linalg.solve(gram + ridge, inputs.T @ outputs) @ lens


def _standardize(projection: Projection, vectors: Tensor) -> None:
    deviation = vectors.std(dim=0, correction=0)
    projection.mean.copy_(vectors.mean(dim=0))
    projection.deviation.copy_(deviation.clamp(min=0.01 * float(deviation.mean()) + 1e-6))


def _draw_weights(model: AttachedModel) -> None:
    for name, weight in model.named_parameters():
        if name.endswith("linear.weight"):
            nn.init.normal_(weight, std=0.7 * weight.shape[1] ** -0.5)
        elif name.endswith(("out.weight", "down.weight", "trail_weights.weight")):
            weight.mul_(0.3)
    nn.init.normal_(model.places.weight, std=0.5)
    bias, score_weight = model.pointer.rank_weights.bias.chunk(2)
    bias.fill_(_FIRST_OFFER_BIAS)
    score_weight.fill_(_FIRST_SCORE_WEIGHT)
