"""Our decoding loop in the place of fairseq's beam search."""

import logging
import weakref
from collections import Counter
from dataclasses import fields, replace
from typing import Any

import torch
from fairseq.dataclass.configs import GenerationConfig
from torch import Tensor

from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.loop import Row
from specdec.engine.models import Models
from specdec.errors import SpecDecError, out_of_memory_advice
from specdec.loaders.fairseq.dictionary import EOS, PAD, UNK
from specdec.options import Options, flag

logger = logging.getLogger(__name__)

_HONOURED = {
    *("max_len_a", "max_len_b", "min_len", "no_repeat_ngram_size", "prefix_size", "unkpen"),
    *("lenpen", "unnormalized", "print_step"),
    # These mean the same with any generator, or nothing with a beam of 1.
    *("_name", "beam", "no_beamable_mm", "no_early_stop", "no_seed_provided", "sacrebleu"),
}


def check_generation_flags(args: Any) -> GenerationConfig:
    """All of fairseq's generation flags. One that is set and that we do not honour is refused."""
    given = {f.name: getattr(args, f.name, f.default) for f in fields(GenerationConfig)}
    for name, default in vars(GenerationConfig()).items():
        if name not in _HONOURED and given[name] != default:
            raise SpecDecError(f"--task specdec does not support {flag(name)}")
    flags = GenerationConfig(**given)
    if flags.beam != 1:
        raise SpecDecError(f"--task specdec is greedy, and the beam is {flags.beam}: pass --beam 1")
    if flags.no_repeat_ngram_size == 1:
        raise SpecDecError("--no-repeat-ngram-size 1 would ban EOS, which each output starts from")
    return flags


class SpeculativeGenerator:
    eos = EOS

    def __init__(self, models: Models, options: Options, flags: GenerationConfig) -> None:
        self._models, self._options, self._flags = models, options, flags
        self._totals: Counter[str] = Counter()
        # fairseq tells a generator nothing when it is done, but it does drop it.
        weakref.finalize(self, _log_summary, self._totals, lossy=options.beta > 1)

    def generate(
        self,
        models: list[Any],
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> list[list[dict[str, Any]]]:
        """One hypothesis for each row of the batch. `prefix_tokens` is [rows, any], padded."""
        if constraints is not None:
            raise SpecDecError("--task specdec does not support --constraints")
        padded = sample["net_input"]["src_tokens"]
        sources = _unpadded(padded)
        shared = self._rules(padded_width=padded.shape[1])
        prefixes = [[]] * len(sources) if prefix_tokens is None else _unpadded(prefix_tokens)
        rules = [replace(shared, forced_prefix=tuple(prefix)) for prefix in prefixes]
        loop = self._models.loop(replace(self._options, batch_size=len(sources)))
        with out_of_memory_advice("lower --batch-size or --max-tokens"):
            rows = sorted(loop.run(sources, rules), key=lambda row: row.index)
        for row in rows:
            self._totals.update(tokens=len(row.log_probs), passes=row.passes)
        return [[self._hypothesis(row)] for row in rows]

    def _rules(self, padded_width: int) -> LogitRules:
        flags, positions = self._flags, self._models.verifier.config.decoder.max_positions
        assert positions
        # fairseq's lengths leave EOS out.
        longest = min(int(flags.max_len_a * padded_width + flags.max_len_b), positions - 1)
        if not 0 <= flags.min_len <= longest:
            raise SpecDecError(
                f"--min-len {flags.min_len} is not within the limit of {longest} tokens "
                "(see --max-len-a and --max-len-b)"
            )
        return replace(
            self._models.checkpoint.rules,
            max_new_tokens=longest + 1,
            min_new_tokens=flags.min_len,
            no_repeat_ngram_size=max(flags.no_repeat_ngram_size, 0),
            penalties=((UNK, flags.unkpen),) if flags.unkpen else (),
        )

    def _hypothesis(self, row: Row) -> dict[str, Any]:
        tokens, scores = torch.tensor(row.tokens[1:]), torch.tensor(row.log_probs)
        scores[tokens == UNK] -= self._flags.unkpen
        length = 1 if self._flags.unnormalized else len(tokens) ** self._flags.lenpen
        return {
            "tokens": tokens,
            "score": scores.sum() / length,
            "positional_scores": scores,
            "attention": torch.empty(0),
            "alignment": torch.empty(0),
            "steps": row.passes,
        }


def _log_summary(totals: Counter[str], lossy: bool) -> None:
    if totals:
        rule = "relaxed acceptance (lossy)" if lossy else "strict acceptance"
        logger.info("%.2f tokens per pass, %s", totals["tokens"] / totals["passes"], rule)


def _unpadded(tokens: Tensor) -> list[list[int]]:
    return [[token for token in row if token != PAD] for row in tokens.tolist()]
