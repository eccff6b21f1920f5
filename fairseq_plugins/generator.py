"""A fairseq generator that decodes with our engine, on the model that fairseq has loaded."""

import logging
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from fairseq.dataclass.configs import GenerationConfig
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModel, TransformerModelBase
from torch import Tensor

from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.request import Request
from specdec.drafters.choice import choose_drafter
from specdec.engine.engine import Engine
from specdec.errors import SpecDecError, out_of_memory_advice
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint, check_dictionary_sizes
from specdec.loaders.fairseq.data_bin import EOS, PAD, UNK, Dictionary
from specdec.loaders.fairseq.stored import StoredModel, current_weights
from specdec.model.backend import Backend
from specdec.options import Options
from specdec.preprocess import decoding_settings

logger = logging.getLogger(__name__)

_NAME = "the model in --path"
# Exactly these: a subclass may compute anything.
_VERIFIERS = (TransformerModel, TransformerModelBase, BARTModel)
_SHARED_SETTINGS = (
    "activation_fn",
    "cross_self_attention",
    "max_source_positions",
    "max_target_positions",
    "no_scale_embedding",
    "no_token_positional_embeddings",
)


class SpeculativeGenerator:
    eos = EOS

    def __init__(
        self,
        checkpoint: FairseqCheckpoint,
        engine: Engine,
        options: Options,
        flags: GenerationConfig,
    ) -> None:
        engine.drafter.check(options)
        self._checkpoint, self._engine, self._options, self._flags = (
            checkpoint,
            engine,
            options,
            flags,
        )
        self._settings = decoding_settings(options, checkpoint.beam_defaults)
        self._settings.log_prob_temperature = flags.temperature
        self._totals: Counter[str] = Counter()
        self._times_seen: Counter[int] = Counter()
        # fairseq tells a generator nothing when it is done, but it does drop it.
        weakref.finalize(self, _log_summary, self._totals, options, engine.drafters_used)

    def generate(
        self,
        models: list[Any],
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> list[list[dict[str, Any]]]:
        """Each source's hypotheses, the best first. `prefix_tokens` is [rows, any], padded."""
        if constraints is not None:
            raise SpecDecError("--task specdec does not support --constraints")
        padded = sample["net_input"]["src_tokens"]
        sources = _unpadded(padded)
        shared = self._rules(padded_width=padded.shape[1])
        prefixes = [[]] * len(sources) if prefix_tokens is None else _unpadded(prefix_tokens)
        rules = [replace(shared, forced_prefix=tuple(prefix)) for prefix in prefixes]
        # fairseq has made the batch, so all of it may run at once.
        settings = replace(self._settings, batch_size=len(sources) * self._flags.beam)
        usual_tokens = self._engine.budget.batch_tokens(settings)
        settings.batch_tokens = max(usual_tokens, padded.numel() * self._flags.beam)
        by_source = [
            [Request(source, own_rules, settings, number, n) for n in range(self._flags.beam)]
            for source, own_rules, number in zip(
                sources, rules, self._numbers(sample, sources), strict=True
            )
        ]
        with out_of_memory_advice("lower --batch-size or --max-tokens"):
            finished = self._engine.complete([request for own in by_source for request in own])
        for request in finished:
            self._totals.update(tokens=len(request.log_probs), passes=request.passes)
        return [
            sorted(map(self._hypothesis, own), key=lambda one: -one["score"]) for own in by_source
        ]

    def _numbers(self, sample: dict[str, Any], sources: list[list[int]]) -> list[int]:
        """What tells the random draws of equal sources apart, whatever else is in the batch."""
        if not self._options.is_random:
            return [0] * len(sources)
        if "id" in sample:
            return sample["id"].tolist()
        numbers = []
        for source in map(hash, map(tuple, sources)):  # fairseq-interactive passes no ids
            numbers.append(self._times_seen[source])
            self._times_seen[source] += 1
        return numbers

    def _rules(self, padded_width: int) -> LogitRules:
        flags, positions = self._flags, self._checkpoint.config.decoder.max_positions
        assert positions
        # fairseq's lengths leave EOS out.
        longest = min(int(flags.max_len_a * padded_width + flags.max_len_b), positions - 1)
        if not 0 <= flags.min_len <= longest:
            raise SpecDecError(
                f"--min-len {flags.min_len} is not within the limit of {longest} tokens "
                "(see --max-len-a and --max-len-b)"
            )
        return replace(
            self._checkpoint.rules,
            max_new_tokens=longest + 1,
            min_new_tokens=flags.min_len,
            no_repeat_ngram_size=max(flags.no_repeat_ngram_size, 0),
            # fairseq subtracts it after the temperature.
            penalties=((UNK, flags.unkpen * flags.temperature),) if flags.unkpen else (),
        )

    def _hypothesis(self, request: Request) -> dict[str, Any]:
        tokens, scores = torch.tensor(request.tokens[1:]), torch.tensor(request.log_probs)
        scores[tokens == UNK] -= self._flags.unkpen
        length = 1 if self._flags.unnormalized else len(tokens) ** self._flags.lenpen
        return {
            "tokens": tokens,
            "score": scores.sum() / length,
            "positional_scores": scores,
            "attention": torch.empty(0),
            "alignment": torch.empty(0),
            "steps": request.passes,
        }


def _log_summary(
    totals: Counter[str], options: Options, drafters_used: Callable[[], str | None]
) -> None:
    if totals:
        rule = f"sampled with seed {options.seed}" if options.sample else "strict acceptance"
        if lossy := options.lossy_rule:
            rule = f"{rule}, {lossy} (lossy)" if options.sample else f"{lossy} (lossy)"
        logger.info("%.2f tokens per pass, %s", totals["tokens"] / totals["passes"], rule)
        if used := drafters_used():
            logger.info("--drafter auto: %s", used)


def _unpadded(tokens: Tensor) -> list[list[int]]:
    return [[token for token in row if token != PAD] for row in tokens.tolist()]


def take_over(
    model: Any, dictionaries: tuple[Dictionary, Dictionary], drafter: str, options: Options
) -> tuple[FairseqCheckpoint, Engine]:
    """Move the weights into our model. fairseq's is left with none, so they are held once."""
    stored, weight = _as_stored(model), next(model.parameters())
    checkpoint = FairseqCheckpoint(stored, dictionaries)
    choice = choose_drafter(drafter, checkpoint)
    choice.check(options)
    engine = Engine.load(checkpoint, choice, Backend.choose(weight.device, weight.dtype))
    stored.weights.clear()
    model.to("meta")
    return checkpoint, engine


def _as_stored(model: Any) -> StoredModel:
    """From the live model, so that `--model-overrides`, `--fp16` and `--cpu` all count."""
    if type(model) not in _VERIFIERS:
        raise SpecDecError(
            f"{_NAME} is a {type(model).__name__}; of fairseq's models, the supported ones are "
            "the Transformers and BART"
        )
    settings = {name: getattr(model.cfg, name) for name in _SHARED_SETTINGS}
    settings |= {"arch": "transformer", "activation_fn": str(settings["activation_fn"])}
    for stack in ("encoder", "decoder"):
        layer = getattr(model, stack).layers[0]
        settings[f"{stack}_attention_heads"] = layer.self_attn.num_heads
        settings[f"{stack}_normalize_before"] = layer.normalize_before
    return StoredModel(_NAME, settings, current_weights(model.state_dict()))


def check_sizes_on_loading(model: Any, dictionaries: tuple[Dictionary, Dictionary]) -> None:
    """With the wrong dictionaries, fairseq itself lists every tensor of the wrong size."""

    def check(module: Any, weights: dict[str, Tensor], *rest: Any) -> None:
        check_dictionary_sizes(StoredModel(_NAME, {}, weights), dictionaries)

    if type(model) in _VERIFIERS:
        model.register_load_state_dict_pre_hook(check)
