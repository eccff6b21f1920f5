"""ROUGE by `rouge-score`, with a Unicode tokenizer, as the default drops letters outside a-z."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from types import SimpleNamespace

import regex

from specdec.errors import SpecDecError
from specdec.evaluation.sentences import split_sentences

ROUGE_NAMES = {
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "rougeLsum": "ROUGE-Lsum",
}
# Thai, Lao, Burmese, Khmer, kana and Han.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = regex.compile(rf"(?V1)[{UNSPACED_SCRIPTS}]|[\p{{L}}\p{{M}}\p{{N}}--{UNSPACED_SCRIPTS}]+")
# English has few letters outside a-z, unless it is full of names, and many of these words.
_ENGLISH_WORDS = {"and", "for", "is", "it", "of", "that", "the", "to", "with"}
_MOST_OTHER_LETTERS, _FEWEST_ENGLISH_WORDS = 0.005, 0.05
# ROUGE-L fills a table with a cell for each pair of words.
_MOST_WORD_PAIRS = 50_000_000


def rouge_of_examples(
    hypotheses: list[str], references: list[list[str]]
) -> tuple[dict[str, list[float]], str]:
    """Each variant's 0-100 score for each example, and the signature. A reference may be None."""
    from rouge_score import rouge_scorer, tokenizers  # type: ignore[import-untyped]

    counts = {sum(text is not None for text in own) for own in zip(*references, strict=True)}
    nrefs = "var" if len(counts) > 1 else counts.pop()
    # Each example takes its best reference, so an empty one never counts.
    references = [[text or "" for text in texts] for texts in references]
    # English keeps the tokenizer of published scores.
    is_english = _may_be_english(" ".join(map(" ".join, references)))
    # The stemmer is slow, so each word goes through it once.
    stems = cache(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(text: str) -> list[str]:
        words = text.split() if is_english else _WORD.findall(text.casefold())
        return [s for w in words for s in (stems(w) if is_english or w.isascii() else [w])]

    _check_lengths(hypotheses, references, tokenize)
    # Passing a tokenizer also stops rouge-score from logging through absl, which would add a
    # handler to the root logger.
    scorer = rouge_scorer.RougeScorer(
        list(ROUGE_NAMES), tokenizer=SimpleNamespace(tokenize=tokenize)
    )
    rows = []
    for example in zip(*map(split_sentences, [hypotheses, *references]), strict=True):
        hypothesis, *targets = map("\n".join, example)
        rows.append(scorer.score_multi(targets, hypothesis))
    settings = f"nrefs:{nrefs}|{'' if is_english else 'tok:unicode|'}stem:yes|mean:f1"
    scores = {key: [100 * row[key].fmeasure for row in rows] for key in ROUGE_NAMES}
    return scores, f"{settings}|rouge-score:{version('rouge-score')}"


def _may_be_english(text: str) -> bool:
    words, letters = _WORD.findall(text.casefold()), "".join(filter(str.isalpha, text))
    if sum(not letter.isascii() for letter in letters) <= _MOST_OTHER_LETTERS * len(letters):
        return True
    return sum(word in _ENGLISH_WORDS for word in words) > _FEWEST_ENGLISH_WORDS * len(words)


def _check_lengths(
    hypotheses: list[str], references: list[list[str]], tokenize: Callable[[str], list[str]]
) -> None:
    for number, example in enumerate(zip(hypotheses, *references, strict=True), 1):
        own, *others = (len(tokenize(text)) for text in example)
        if own * max(others) > _MOST_WORD_PAIRS:
            raise SpecDecError(
                f"example {number} is too long for ROUGE: its {own:,} words times its reference's "
                f"{max(others):,} are over {_MOST_WORD_PAIRS:,}; give one example a line"
            )
