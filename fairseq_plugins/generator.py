"""fairseq's generators: speculative decoding, a drafter by itself, and scoring references."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from fairseq.dataclass.configs import GenerationConfig
from fairseq.sequence_scorer import SequenceScorer
from torch import Tensor

from fairseq_plugins.flags import unsupported
from specdec.api import Generator
from specdec.decoding.acceptance import Strict
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.request import Output, Request, Settings
from specdec.drafters.independent.drafter import decode_alone
from specdec.drafters.independent.model import SpecDrafter
from specdec.errors import SpecDecError, out_of_memory_advice
from specdec.job import Finished
from specdec.loaders.fairseq.checkpoint import default_rules
from specdec.loaders.fairseq.data_bin import EOS, PAD, UNK
from specdec.options import Options
from specdec.preprocess import Source

logger = logging.getLogger(__name__)

# For each source, its hypotheses, the best first.
Hypotheses = list[list[dict[str, Any]]]


class BatchGenerator(ABC):
    """Turns fairseq's batches into sources, and their outputs into fairseq's hypotheses."""

    eos = EOS

    def __init__(self, positions: int, options: Options, flags: GenerationConfig) -> None:
        self._positions, self._options, self._flags = positions, options, flags
        self._times_seen: Counter[int] = Counter()

    def generate(
        self,
        models: list[Any],
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> Hypotheses:
        """`prefix_tokens` is [rows, any], padded."""
        if constraints is not None:
            raise unsupported("--constraints")
        padded = sample["net_input"]["src_tokens"]
        rows = _unpadded(padded)
        shared = self._rules(padded_width=padded.shape[1])
        prefixes = [[]] * len(rows) if prefix_tokens is None else _unpadded(prefix_tokens)
        rules = [replace(shared, forced_prefix=tuple(prefix)) for prefix in prefixes]
        sources = list(map(Source, rows, rules, self._numbers(sample, rows)))
        samples = self._options.num_samples or 1
        with out_of_memory_advice("lower --batch-size or --max-tokens"):
            decoded = self._decode(sources, padded.numel())
        found: Hypotheses = [[] for _ in sources]
        for index, each in enumerate(decoded):
            row, lengths = index // samples, each.accepted_lengths
            found[row] += [
                self._hypothesis(o, lengths) for o in _distinct(each.outputs, rules[row])
            ]
        return [sorted(own, key=lambda one: -one["score"]) for own in found]

    @abstractmethod
    def _decode(self, sources: list[Source], padded_tokens: int) -> Sequence[Finished | Request]:
        """Each source's samples, in order."""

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
        flags, positions = self._flags, self._positions
        # fairseq's lengths leave EOS out.
        longest = min(int(flags.max_len_a * padded_width + flags.max_len_b), positions - 1)
        if not 0 <= flags.min_len <= longest:
            raise SpecDecError(
                f"--min-len {flags.min_len} is not within the limit of {longest} tokens "
                "(see --max-len-a and --max-len-b)"
            )
        return replace(
            default_rules(positions),
            max_new_tokens=longest + 1,
            min_new_tokens=flags.min_len,
            no_repeat_ngram_size=max(flags.no_repeat_ngram_size, 0),
            # fairseq subtracts it after the temperature.
            penalties=((UNK, flags.unkpen * flags.temperature),) if flags.unkpen else (),
        )

    def _hypothesis(self, output: Output, accepted_lengths: list[int]) -> dict[str, Any]:
        tokens, scores = torch.tensor(output.tokens), torch.tensor(output.log_probs)
        scores[tokens == UNK] -= self._flags.unkpen
        length = 1 if self._flags.unnormalized else len(tokens) ** self._flags.lenpen
        return {
            "tokens": tokens,
            "score": scores.sum() / length,
            "positional_scores": scores,
            "attention": torch.empty(0),
            "alignment": torch.empty(0),
            "steps": len(accepted_lengths),
            "accepted_lengths": accepted_lengths,
        }


class SpeculativeGenerator(BatchGenerator):
    def __init__(self, generator: Generator, options: Options, flags: GenerationConfig) -> None:
        positions = generator.checkpoint.config.decoder.max_positions
        assert positions
        super().__init__(positions, options, flags)
        self.generator = generator
        self._usual_batch_tokens = generator.submit([], options).batch_tokens
        self._totals: Counter[str] = Counter()
        # fairseq tells a generator nothing when it is done, but it does drop it.
        weakref.finalize(self, _log_summary, self._totals, options, generator.drafters_used)

    def _decode(self, sources: list[Source], padded_tokens: int) -> list[Finished]:
        # fairseq has made the batch, so all of it may run at once.
        samples = self._options.num_samples or 1
        tokens = max(self._usual_batch_tokens, padded_tokens * samples)
        options = replace(self._options, batch_size=len(sources) * samples, batch_tokens=tokens)
        job = self.generator.submit(
            sources, options, ranks_like_fairseq=True, log_prob_temperature=self._flags.temperature
        )
        for each in (decoded := list(job.in_order())):
            self._totals.update(
                tokens=sum(each.accepted_lengths), passes=len(each.accepted_lengths)
            )
        return decoded


class DrafterGenerator(BatchGenerator):
    """Decodes with an independent Spec-Drafter that nothing verifies."""

    def __init__(self, model: SpecDrafter, options: Options, flags: GenerationConfig) -> None:
        super().__init__(model.max_positions, options, flags)
        self._model, trained = model, model.config.block_size
        self._block_size = options.block_size or trained
        if self._block_size > trained:
            raise SpecDecError(
                f"--block-size {self._block_size} is more than the {trained} tokens that the "
                "model in --path was trained to draft"
            )
        logger.warning("--path names a Spec-Drafter, so nothing verifies its drafts (lossy)")

    @torch.no_grad()
    def _decode(self, sources: list[Source], padded_tokens: int) -> list[Request]:
        settings = Settings(Strict())
        requests = [
            Request(each.tokens, cast(LogitRules, each.rules), settings) for each in sources
        ]
        decode_alone(self._model, requests, self._block_size)
        return requests


class ReferenceScorer(SequenceScorer):
    """fairseq's own scorer. It reads a reference in one pass, so there is nothing to draft."""

    def generate(self, models: list[Any], sample: dict[str, Any], **rest: Any) -> Hypotheses:
        if sample.get("target") is None:
            raise SpecDecError("--score-reference needs fairseq-generate, on a split with targets")
        return [[own | {"steps": 1}] for [own] in super().generate(models, sample, **rest)]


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


def _distinct(outputs: list[Output], rules: LogitRules) -> list[Output]:
    """Without the repeats that fill a short list. fairseq has those only if the prefix ends."""
    if EOS in rules.forced_prefix[: rules.max_new_tokens - 1]:
        return outputs
    return list({tuple(output.tokens): output for output in outputs}.values())


def _unpadded(tokens: Tensor) -> list[list[int]]:
    return [[token for token in row if token != PAD] for row in tokens.tolist()]
