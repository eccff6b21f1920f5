"""Translate a document's segments, a sentence at a time and all in one batch."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import NamedTuple, TypeAlias, TypeVar

import regex
from babel.core import get_global

from specdec.checks import DENSE_SCRIPTS, in_order
from specdec.documents.cancel import check_cancelled
from specdec.documents.formats import Context, Document, parse
from specdec.documents.glossary import Glossary
from specdec.documents.lexicon import Lexicon
from specdec.documents.proof import damaging_segments
from specdec.documents.repair import SentenceTranslator, Translated
from specdec.documents.replies import Mender
from specdec.documents.result import Decode, Decoded, DocumentResult, Passage, Prompts
from specdec.documents.rounds import Ban, Job, Prompt, Reply, run, together, with_fields
from specdec.documents.segments import (
    Markup,
    Missed,
    Part,
    Piece,
    Segment,
    assemble,
    cut,
    leaves_of,
    plain_text,
    segments_of,
    segments_with_fallback,
    shown,
    written,
)
from specdec.documents.sentences import Range, sentence_ranges
from specdec.errors import SpecDecError, option
from specdec.io.reading import Input
from specdec.loaders.opening import AnyCheckpoint
from specdec.loaders.readable import can_read
from specdec.loaders.tasks import Direction, Tasks, iso_code
from specdec.options import Options
from specdec.preprocess import Preprocessor

logger = logging.getLogger(__name__)

# Translation models learn from single sentences, and drop parts of sources much longer than this.
_LONGEST_SENTENCE = 160
# This limit cuts a runaway output short. No sound output reaches it.
_LONGEST_OUTPUT = 3 * _LONGEST_SENTENCE
_BANS: tuple[Ban, ...] = (None, "repeats", "unknown")
_BANNED_NGRAM = 3
# In characters. The tokenizer holds up other threads, and takes 200 bytes for each.
_TOKENIZED_AT_ONCE = 4096
# A hard line break ends a sentence, unless a small letter follows.
_ENDING_BREAK = regex.compile(r"\n(?! *\p{Ll})")
_ENDS_DENSE = re.compile(f"[{DENSE_SCRIPTS}\u3000-\u303f\uff00-\uff65]\\Z")

T = TypeVar("T")
# Takes a sentence, whether to be cautious, and its line. An update answers from its record.
TranslateSentence: TypeAlias = Callable[[list[Part], bool, int], Job[Translated]]


class _Done(NamedTuple):
    # What the file gets for a segment. None if it has to keep its source.
    text: str | None
    flagged: tuple[Passage, ...]

    @property
    def keeps_a_sentence(self) -> bool:
        return any({"untranslated", "other_language"} & set(own.warnings) for own in self.flagged)


class Translator:
    """Translates documents. Raises SpecDecError if the options do not suit the model."""

    def __init__(
        self, checkpoint: AnyCheckpoint, options: Options, glossary: Glossary | None = None
    ) -> None:
        options.check_gives_one_output("translate")
        tasks, language = checkpoint.tasks, options.source_lang
        if options.prefix and tasks.reads_prefix:  # the language still says how to find sentences
            options = replace(options, source_lang=None)
        elif tasks.summarization and not (tasks.targets or options.prefix):
            raise SpecDecError(f"{checkpoint.name} is a summarizer: use `summarize`")
        elif tasks.reads_prefix and not (tasks.prefixes or options.target_lang):
            raise SpecDecError(
                f"{checkpoint.name} lists no languages: give its task as {option('prefix')}"
            )
        elif (
            len(tasks.targets) > 1 and not options.target_lang and not _forces_language(checkpoint)
        ):
            raise SpecDecError(f"{tasks.describe()}: choose by {option('target_lang')}")
        elif tasks.prefixes and not options.target_lang:
            options = replace(options, target_lang=tasks.targets[0])
        limit = options.max_new_tokens or min(checkpoint.rules.max_new_tokens, _LONGEST_OUTPUT)
        options = replace(options, max_new_tokens=limit)
        self._usual = usual = Preprocessor(checkpoint, options, translates=True)
        tokenizer, unknown = usual.tokenizer, usual.tokenizer.unknown_tokens[1]
        self._preprocessors: dict[Ban, Preprocessor] = {None: usual}
        self._longest = min(usual.source_limit, _LONGEST_SENTENCE)
        if not self._fits("X1 a"):
            raise SpecDecError(f"a source of {self._longest} tokens has no room beside the prefix")

        source, target = _languages(tasks, usual.direction)
        source = language or source or tokenizer.default_source_lang
        self._language = iso_code(source or next(iter(tasks.sources), "en"))
        # A BCP 47 tag, or None if the model does not say what it writes.
        self.target_lang = target and _language_tag(target, options.target_lang)
        codes = source and iso_code(source), target and iso_code(target)
        cached = lru_cache(maxsize=4096)
        self._checkpoint, self.glossary = checkpoint, glossary or Glossary({})
        self.sentences = SentenceTranslator(
            self.glossary, Lexicon(*codes), cached(self._can_read), cached(self._fits)
        )
        self._mender = Mender(
            *codes, cached(lambda text: unknown not in tokenizer.encode_outputs([text])[0])
        )

    def parse(
        self, text: str, format: str, columns: Sequence[str] = (), encoding: str | None = None
    ) -> Document:
        return parse(text, format, Context(self.target_lang, columns, encoding))

    def translate(self, document: Document, decode: Decode) -> DocumentResult:
        return self.translate_all([document], decode)[0]

    def translate_all(self, documents: Sequence[Document], decode: Decode) -> list[DocumentResult]:
        results = Translator.run_jobs([(self, self.job(each)) for each in documents], decode)
        self.warn_of_unused_glossary()
        return results

    def warn_of_unused_glossary(self) -> None:
        if self.glossary.is_unused:
            logger.warning("no term of the glossary is in the text that was translated")

    @staticmethod
    def run_jobs(jobs: Sequence[tuple["Translator", Job[T]]], decode: Decode) -> list[T]:
        """The jobs share batches. Their translators may differ in language and glossary only."""
        translators = {own._usual.options.target_lang: own for own, _ in jobs}
        tagged = (with_fields(job, target_lang=own._usual.options.target_lang) for own, job in jobs)
        return (
            run(together(tagged), partial(jobs[0][0]._answer, decode, translators)) if jobs else []
        )

    def prompts(self, document: Document) -> list[Prompts]:
        """One for each sentence. A sentence in another language, or of no words, has no prompt."""
        return [partial(self._first_prompts, each) for each in self.sentences_in(document.pieces)]

    def sentences_in(self, pieces: Iterable[Piece]) -> Iterator[list[Part]]:
        for segment in segments_of(pieces):
            yield from cut(segment.parts, self._sentence_ranges(segment.parts))[1::2]
            for part in segment.parts:
                if isinstance(part, Markup) and part.inner:
                    yield from self.sentences_in(part.inner)

    def ranked(self, documents: Sequence[Document], decode: Decode) -> Iterator[list[str]]:
        """The texts with each sentence's best beam, then with its second best, and so on."""
        beams = self._usual.options.beam or 1
        known: dict[tuple[Preprocessor, str], list[Decoded]] = {}

        def at_rank(rank: int, call: Preprocessor, inputs: list[Input]) -> list[Decoded]:
            new = [given for given in inputs if (call, given.text) not in known]
            all_beams = Preprocessor(self._checkpoint, replace(call.options, nbest=beams), True)
            results = iter(list(decode(all_beams, new)))
            known.update({(call, given.text): list(islice(results, beams)) for given in new})
            return [known[call, given.text][rank] for given in inputs]

        for rank in range(beams):
            yield [each.text for each in self.translate_all(documents, partial(at_rank, rank))]

    def job(
        self, document: Document, translate: TranslateSentence | None = None
    ) -> Job[DocumentResult]:
        translate = translate or (
            lambda parts, cautious, _: self.sentences.translate(parts, cautious)
        )
        done = yield from self._segments(segments_of(document.pieces), translate)
        if damaging := damaging_segments(document, _texts(done)):
            done |= yield from self._segments(damaging, translate, cautious=True)
            done |= {each: _kept(each) for each in damaging_segments(document, _texts(done))}
        for segment in segments_with_fallback(document.pieces):
            if done[segment].keeps_a_sentence:
                done[segment] = done[segment]._replace(text=None)
        output = document.format.finish(document.text, assemble(document.pieces, _texts(done)))
        return DocumentResult(text=document.bom + output, flagged=_flagged(document.pieces, done))

    def _first_prompts(self, sentence: list[Part]) -> list[str]:
        return [prompt.text for prompt in next(self.sentences.translate(sentence), [])]

    def _segments(
        self, segments: Iterable[Segment], translate: TranslateSentence, cautious: bool = False
    ) -> Job[dict[Segment, _Done]]:
        own = list(segments)
        done = yield from together(self._segment(segment, translate, cautious) for segment in own)
        return dict(zip(own, done, strict=True))

    def _segment(
        self, segment: Segment, translate: TranslateSentence, cautious: bool
    ) -> Job[_Done]:
        pieces = cut(segment.parts, self._sentence_ranges(segment.parts))
        sources = pieces[1::2]
        done = yield from together(translate(each, cautious, segment.line) for each in sources)
        flagged = tuple(
            _passage(segment.line, written(source), written(own.parts), own.warnings)
            for source, own in zip(sources, done, strict=True)
            if own.warnings
        )
        pieces[1::2] = outputs = [own.parts for own in done]
        filled: dict[Part, Part] = {}
        for markup in segment.parts:
            if isinstance(markup, Markup) and markup.inner:
                inner = yield from self._segments(segments_of(markup.inner), translate, cautious)
                flagged += _flagged(markup.inner, inner)
                if (source := assemble(markup.inner, _texts(inner))) != markup.source:
                    filled[markup] = replace(markup, source=source)
        if outputs == sources and not filled:
            return _Done(segment.source, flagged)
        for index in range(2, len(pieces) - 1, 2):  # Chinese has no space between sentences
            sentence, gap = map(plain_text, pieces[index - 1 : index + 1])
            if not gap and not _ENDS_DENSE.search(sentence):
                pieces[index].append(" ")
        parts = [filled.get(part, part) for part in chain.from_iterable(pieces)]
        if (text := segment.write(parts)) is not None:
            return _Done(text, flagged)
        return _kept(segment) if cautious else (yield from self._segment(segment, translate, True))

    def _sentence_ranges(self, parts: Sequence[Part]) -> Iterator[Range]:
        lined = "".join(
            "\n"
            if isinstance(part, Markup) and part.is_hard
            else plain_text([part]).replace("\n", " ")
            for part in parts
        )
        at = 0
        for line in _ENDING_BREAK.split(lined):
            for start, end in sentence_ranges(line, self._language):
                yield at + start, at + end
            at += len(line) + 1

    def _answer(
        self, decode: Decode, translators: Mapping[str | None, "Translator"], prompts: list[Prompt]
    ) -> dict[Prompt, Reply]:
        replies = {}
        for ban in _BANS:
            if not (own := [prompt for prompt in prompts if prompt.ban == ban]):
                continue
            preprocessor = self._preprocessor(ban)
            inputs = [Input("a sentence", prompt.text, hint=prompt.hint) for prompt in own]
            if len(translators) > 1:
                for given, prompt in zip(inputs, own, strict=True):
                    given.target_lang = prompt.target_lang
            for prompt, result in zip(own, decode(preprocessor, inputs), strict=True):
                text = preprocessor.tokenizer.decode_faithfully(result.token_ids)
                mender = translators[prompt.target_lang]._mender
                replies[prompt] = mender.reply(prompt.text, text, set(result.warnings))
        return replies

    def _preprocessor(self, ban: Ban) -> Preprocessor:
        """Made when first needed, as a server makes a Translator for each request."""
        if ban not in self._preprocessors:
            options, unknown = self._usual.options, self._usual.tokenizer.unknown_tokens[1]
            if ban == "repeats":
                options = replace(options, no_repeat_ngram_size=_BANNED_NGRAM)
            else:
                options = replace(
                    options, suppress_tokens=[*self._usual.rules.suppress_tokens, unknown]
                )
            self._preprocessors[ban] = Preprocessor(self._checkpoint, options, translates=True)
        return self._preprocessors[ban]

    def _can_read(self, text: str) -> bool:
        for start in range(0, len(text), _TOKENIZED_AT_ONCE):
            check_cancelled()
            if not can_read(self._checkpoint, text[start : start + _TOKENIZED_AT_ONCE]):
                return False
        return True

    def _fits(self, text: str) -> bool:
        # Counting a huge text's tokens at each halving would take more than linear time.
        return len(text) <= 16 * self._longest and self._usual.count_tokens(text) <= self._longest


def _languages(tasks: Tasks, direction: Direction) -> tuple[str | None, str | None]:
    """The source's and the target's codes, where the call or the model leaves no doubt."""
    if tasks.reads_prefix:
        return tasks.pair_for(direction.prefix) or (direction.source, direction.target)
    source, target = (own[0] if len(own) == 1 else None for own in (tasks.sources, tasks.targets))
    return direction.source or source, direction.target or target


def _language_tag(own: str, given: str | None) -> str:
    """For BCP 47: "de" for "deu_Latn". A region counts only if the user named it, as in "pt_BR"."""
    code = given or own
    language, details = iso_code(code), re.split("[-_]", code)[1:]
    if code == own:
        usual = get_global("likely_subtags").get(language, "").split("_")
        details = [script for script in details if len(script) == 4 and script not in usual]
    return "-".join([language, *(d.title() if len(d) == 4 else d.upper() for d in details)])


def _forces_language(checkpoint: AnyCheckpoint) -> bool:
    first_tokens = checkpoint.rules.start_token, checkpoint.rules.forced_first_token
    return any(map(checkpoint.tokenizer.is_language_token, first_tokens))


def _texts(done: Mapping[Segment, _Done]) -> dict[Segment, str]:
    return {segment: own.text for segment, own in done.items() if own.text is not None}


def _flagged(pieces: Iterable[Piece], done: Mapping[Segment, _Done]) -> tuple[Passage, ...]:
    each = (done[leaf] if isinstance(leaf, Segment) else _kept(leaf) for leaf in leaves_of(pieces))
    return tuple(passage for own in each for passage in own.flagged)


def _kept(leaf: Segment | Missed) -> _Done:
    text = shown(leaf)
    return _Done(None, (_passage(leaf.line, text, text, {"untranslated"}),))


def _passage(line: int, source: str, output: str, warnings: Set[str]) -> Passage:
    return Passage(line=line, source=source, output=output, warnings=in_order(warnings))
