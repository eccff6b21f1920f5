"""Our decoding loop in the place of fairseq's beam search."""

import logging
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from fairseq.dataclass.configs import GenerationConfig
from torch import Tensor

from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.rows import Row
from specdec.engine.models import Models
from specdec.errors import SpecDecError, out_of_memory_advice
from specdec.loaders.fairseq.dictionary import EOS, PAD, UNK
from specdec.options import Options

logger = logging.getLogger(__name__)


class SpeculativeGenerator:
    eos = EOS

    def __init__(self, models: Models, options: Options, flags: GenerationConfig) -> None:
        self._models, self._options, self._flags = models, options, flags
        self._totals: Counter[str] = Counter()
        self._times_seen: Counter[int] = Counter()
        # fairseq tells a generator nothing when it is done, but it does drop it.
        weakref.finalize(self, _log_summary, self._totals, options)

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
        options = replace(self._options, batch_size=len(sources) * self._flags.beam)
        loop = replace(self._models.loop(options), batch_tokens=None)  # fairseq bounds its batches
        loop.log_prob_temperature = self._flags.temperature
        hypotheses: list[list[dict[str, Any]]] = [[] for _ in sources]
        with out_of_memory_advice("lower --batch-size or --max-tokens"):
            rows = list(loop.run(sources, rules, self._numbers(sample, sources)))
        for row in sorted(rows, key=lambda row: row.sample):
            self._totals.update(tokens=len(row.log_probs), passes=row.passes)
            hypotheses[row.index].append(self._hypothesis(row))
        return [sorted(each, key=lambda one: -one["score"]) for each in hypotheses]

    def _numbers(self, sample: dict[str, Any], sources: list[list[int]]) -> list[int] | None:
        """What tells the random draws of equal sources apart, whatever their batch mates."""
        if not self._options.is_random:
            return None
        if "id" in sample:
            return sample["id"].tolist()
        numbers = []
        for source in map(hash, map(tuple, sources)):  # fairseq-interactive passes no ids
            numbers.append(self._times_seen[source])
            self._times_seen[source] += 1
        return numbers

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
            # fairseq subtracts it after the temperature.
            penalties=((UNK, flags.unkpen * flags.temperature),) if flags.unkpen else (),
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


def _log_summary(totals: Counter[str], options: Options) -> None:
    if totals:
        rule = f"sampled with seed {options.seed}" if options.sample else "strict acceptance"
        if lossy := options.lossy_rule:
            rule = f"{rule}, {lossy} (lossy)" if options.sample else f"{lossy} (lossy)"
        logger.info("%.2f tokens per pass, %s", totals["tokens"] / totals["passes"], rule)


def _unpadded(tokens: Tensor) -> list[list[int]]:
    return [[token for token in row if token != PAD] for row in tokens.tolist()]
