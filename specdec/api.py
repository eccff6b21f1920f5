"""The Python API: `load` a model, then `translate`, `summarize` or `generate`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from collections.abc import Generator as Closable
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from typing import Any

import torch

from specdec.decoding.request import Request
from specdec.documents import formats
from specdec.documents.result import DocumentResult
from specdec.drafters.choice import DrafterChoice, choose_drafter
from specdec.drafters.custom import Drafter
from specdec.engine.engine import Engine
from specdec.errors import SpecDecError, option, out_of_memory_advice
from specdec.io.reading import ROW_OPTIONS, Input
from specdec.loaders.huggingface import Checkpoint
from specdec.loaders.opening import (
    AnyCheckpoint,
    commit_of,
    open_verifier,
    warn_of_unapplied_settings,
)
from specdec.loaders.origins import InMemory
from specdec.model.backend import Backend
from specdec.options import Name, Options, TextFiles
from specdec.postprocess import Result, Scored, results, settled_text
from specdec.preprocess import Preprocessor

# Inputs are read, and sorted by length, in windows of this many batches, and no more requests.
_BATCHES_A_WINDOW, _LARGEST_WINDOW = 32, 16384
_RESCORED_WINDOW = 1024
_MEMORY_ADVICE = (
    f"lower {option('max_source_tokens')}, {option('max_new_tokens')} or {option('beam')}, or use "
    f"a smaller {option('dtype')}"
)

_PLURALS = {"hint": "hints", "target_prefix": "prefixes"}

# One for all texts, or one for each.
ForEach = str | Iterable[str | None] | None


def load(
    model: Name | torch.nn.Module,
    *,
    drafter: Name | Drafter[Any] = "auto",
    device: str | torch.device | None = None,
    dtype: str = "float32",
    threads: int | None = None,
    source_dict: Name | None = None,
    target_dict: Name | None = None,
    bpe_model: Name | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
) -> "Generator":
    """Load a Hugging Face checkpoint, by hub name or folder, or a fairseq checkpoint's file.

    `model` may be a transformers model instead. Its weights are copied, and it is left unchanged.

    drafter: "auto" uses whichever drafter is paying. The others are "copy", "self", "none", a
        Spec-Drafter by its name, folder or file, an n-gram file, a smaller model with the same
        vocabulary, or your own `Drafter`.
    device: "cpu", "cuda" or "cuda:N"; by default the GPU if there is one.
    dtype: "float32", "bfloat16", "float16" or, on a CPU, "int8".
    threads: sets PyTorch's thread count, for the whole process. Without it, none is changed.
    source_dict, target_dict, bpe_model: a fairseq checkpoint's files, if they are not beside it.
    tokenizer: a transformers model's tokenizer; for a fairseq checkpoint, "moses" or "none".
    revision: a hub model's branch, tag or commit.
    """
    files = {"source_dict": source_dict, "target_dict": target_dict, "bpe_model": bpe_model}
    if isinstance(model, torch.nn.Module):
        if named := [name for name, v in (files | {"revision": revision}).items() if v is not None]:
            raise SpecDecError(f"a model that is in memory takes no {named[0]}")
        with closing(InMemory(model, tokenizer)) as origin:
            return _generator(Checkpoint(origin), drafter, device, dtype, threads)
    checkpoint = open_verifier(model, TextFiles(**files, tokenizer=tokenizer), revision)
    generator = _generator(checkpoint, drafter, device, dtype, threads)
    generator._load_again = partial(
        load,
        model,
        drafter=drafter,
        device=device,
        dtype=dtype,
        threads=threads,
        tokenizer=tokenizer,
        revision=commit_of(checkpoint),
        **files,
    )
    return generator


def _generator(
    checkpoint: AnyCheckpoint,
    drafter: Name | Drafter[Any],
    device: str | torch.device | None,
    dtype: str,
    threads: int | None,
) -> "Generator":
    backend = Backend.choose(device, dtype)
    engine = Engine.load(checkpoint, choose_drafter(drafter, checkpoint), backend, threads)
    warn_of_unapplied_settings(checkpoint)
    return Generator(checkpoint, engine)


class Generator:
    """A loaded verifier and its drafter, from `specdec.load`. Threads share it, and its passes."""

    def __init__(self, checkpoint: AnyCheckpoint, engine: Engine) -> None:
        self.checkpoint, self._engine = checkpoint, engine
        self.drafter = engine.drafter
        self._load_again: Callable[[], Generator] | None = None

    def __reduce__(self) -> tuple[Callable[[], "Generator"], tuple[()]]:
        """A pickle holds the arguments of `load` and no weights, so unpickling loads them."""
        if self._load_again is None:
            raise SpecDecError(
                "only a Generator that was loaded by a name or a path can be pickled"
            )
        return self._load_again, ()

    def __copy__(self) -> "Generator":
        return self

    def with_drafter(self, drafter: Name | Drafter[Any] | DrafterChoice) -> "Generator":
        """Another Generator on the same weights."""
        if not isinstance(drafter, DrafterChoice):
            drafter = choose_drafter(drafter, self.checkpoint)
        return Generator(self.checkpoint, self._engine.with_drafter(drafter))

    def translate(
        self,
        text: str,
        *,
        format: str = "text",
        column: str | Sequence[str] | None = None,
        glossary: Name | Mapping[str, str] | None = None,
        **options: Any,
    ) -> DocumentResult:
        """Translate a document of any length, and keep its markup and placeholders.

        format: "text", "markdown", "html", "srt", "vtt", "po" or "csv".
        column: for "csv", the name of the column to translate, or a list of them.
        glossary: terms and their translations, as a dict or a file with a tab between the two.
        The other options are `generate`'s, such as `source_lang` and `target_lang`.
        """
        # Imported here, so that `generate` does not wait for their libraries.
        from specdec.documents.glossary import Glossary
        from specdec.documents.translation import Translator

        translator = Translator(self.checkpoint, self._options(options), Glossary.of(glossary))
        columns: Any = column if isinstance(column, list | tuple | None) else [column]
        document = translator.parse(text, format, columns or ())
        return translator.translate(document, partial(decode_inputs, self._engine))

    def summarize(self, text: str, *, format: str = "text", **options: Any) -> DocumentResult:
        """Summarize a document of any length. The options are `generate`'s.

        format: "text", "markdown", "html", "srt" or "vtt". The summary is plain text.
        """
        from specdec.documents.summary import Summarizer

        if format not in formats.PROSE:
            raise SpecDecError(f"summarize takes {', '.join(formats.PROSE)}, not {format!r}")
        summarizer = Summarizer(self.checkpoint, self._options(options))
        document = summarizer.parse(text, format)
        return summarizer.summarize(document, partial(decode_inputs, self._engine))

    def generate(
        self,
        texts: Iterable[str],
        *,
        source_lang: ForEach = None,
        target_lang: ForEach = None,
        hint: ForEach = None,
        **options: Any,
    ) -> list[Result]:
        """One `Result` for each text, in order; with `num_samples` or `nbest`, that many.

        A language, a hint or a target_prefix is one for all texts, or a list with one for each. A
        hint is a guess at the output, such as an earlier one: it saves time, and changes no token.
        The other options are the flags of `specdec generate`:

        input: prefix, max_source_tokens, target_prefix
        beam search: beam, nbest, length_penalty, early_stopping
        speculation: block_size, beta, tau, batch_size, batch_tokens
        sampling: sample, temperature, top_k, top_p, lenience, seed, num_samples
        logit rules: max_new_tokens, min_new_tokens, no_repeat_ngram_size, repetition_penalty,
            forced_bos_token_id, forced_eos_token_id, bad_words_ids, suppress_tokens,
            begin_suppress_tokens
        """
        preprocessor, inputs = self._plan(texts, source_lang, target_lang, hint, options)
        # A bad input fails before any work is done.
        checked = list(map(preprocessor.prepare, inputs))
        return list(decode_inputs(self._engine, preprocessor, checked))

    def generate_iter(
        self,
        texts: Iterable[str],
        *,
        source_lang: ForEach = None,
        target_lang: ForEach = None,
        hint: ForEach = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Like `generate`, but reads and yields as it goes, so memory stays bounded."""
        preprocessor, inputs = self._plan(texts, source_lang, target_lang, hint, options)
        return decode_inputs(self._engine, preprocessor, inputs)

    def stream(
        self,
        text: str,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        hint: str | None = None,
        **options: Any,
    ) -> Closable[str, None, Result]:
        """One text's output in pieces, as passes accept it. They join to `generate`'s text.

        It runs passes only while it is asked for the next piece, and `close()` frees its memory.
        At its end, the generator returns the `Result`.
        """
        named = {**options, "source_lang": source_lang, "target_lang": target_lang}
        preprocessor = Preprocessor(self.checkpoint, self._options(named), streams=True)
        if preprocessor.options.outputs_each > 1:
            raise SpecDecError("stream gives one output, so it takes no num_samples or nbest")
        if hint:
            self._engine.drafter.check_hint(preprocessor.options)
        return self._pieces(preprocessor, preprocessor.prepare(Input("the text", text, hint=hint)))

    def rescore(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        source_lang: ForEach = None,
        target_lang: ForEach = None,
        **options: Any,
    ) -> list[Scored]:
        """The model's log-probabilities of each target, given the source at the same index.

        The other options are `prefix` and `max_source_tokens`.
        """
        if others := sorted(options.keys() - {"prefix", "max_source_tokens"}):
            raise SpecDecError(f"rescore takes no {others[0]}")
        if not (_is_list_like(sources) and _is_list_like(targets)):
            raise SpecDecError("rescore takes two lists of strings")
        preprocessor, inputs = self._plan(sources, source_lang, target_lang, None, options)
        given = list(map(preprocessor.prepare, inputs))
        wanted = [Input(f"target {number}", text) for number, text in enumerate(targets, 1)]
        if len(given) != len(wanted):
            raise SpecDecError(f"there are {len(given)} sources and {len(wanted)} targets")
        return list(rescore_inputs(self._engine, preprocessor, zip(given, wanted, strict=True)))

    def _pieces(self, preprocessor: Preprocessor, given: Input) -> Closable[str, None, Result]:
        request, sent = preprocessor.request(given), ""
        with out_of_memory_advice(_MEMORY_ADVICE), closing(self._engine.stream(request)) as passes:
            for _ in passes:
                if outputs := request.outputs:
                    text = preprocessor.tokenizer.decode(outputs[0].tokens)
                else:
                    text = settled_text(preprocessor.tokenizer.decode(request.tokens[1:]))
                # A request that starts again falls behind what was sent, and then catches up.
                if len(text) > len(sent) and text.startswith(sent):
                    yield text[len(sent) :]
                    sent = text
        if request.restarts and not text.startswith(sent):  # rounding may depend on the batch
            raise SpecDecError("the output changed when it had to be decoded again; try once more")
        return results(request, preprocessor.tokenizer, partial(preprocessor.warnings, given))[0]

    def _options(self, keywords: Mapping[str, Any]) -> Options:
        options = Options.from_keywords(keywords)
        self._engine.drafter.check(options)
        return options

    def _plan(
        self,
        texts: Iterable[str],
        source_lang: ForEach,
        target_lang: ForEach,
        hint: ForEach,
        keywords: Mapping[str, Any],
    ) -> tuple[Preprocessor, Iterator[Input]]:
        if not _is_list_like(texts):
            raise SpecDecError(
                f"generate takes a list of strings, not a {type(texts).__name__}; "
                "put a single text in a list"
            )
        given = {**keywords, "source_lang": source_lang, "target_lang": target_lang}
        for_each = {k: given.pop(k) for k in ROW_OPTIONS if _is_list_like(given.get(k))}
        preprocessor = Preprocessor(self.checkpoint, self._options(given))
        for_each["hint"] = hint if _is_list_like(hint) else repeat(hint)
        return preprocessor, _inputs(texts, for_each, preprocessor)


def decode_inputs(
    engine: Engine,
    preprocessor: Preprocessor,
    inputs: Iterable[Input],
    on_finish: Callable[[Request, Input, list[Result]], object] = lambda *_: None,
    on_error: Callable[[SpecDecError], object] | None = None,
) -> Iterator[Result]:
    """The results in the order of their inputs.

    `on_finish` sees each request as it finishes, which may be long before its turn. With
    `on_error`, an input that fails is reported to that, and gets empty results.
    """
    samples = preprocessor.options.num_samples or 1
    batch_size = engine.budget.batch_size(preprocessor.settings)
    window_size = 1 if batch_size == 1 else min(batch_size * _BATCHES_A_WINDOW, _LARGEST_WINDOW)
    remaining = iter(inputs)
    while window := list(islice(remaining, max(window_size // samples, 1))):
        indices: dict[Request, int] = {}
        for given in window:
            first = _request_or_blank(engine, preprocessor, given, on_error)
            for sample in range(samples):
                indices[replace(first, sample=sample) if sample else first] = len(indices)
        early: dict[int, list[Result]] = {}
        turn, failed = 0, set()
        with closing(engine.run(list(indices))) as finished:
            for request in finished:
                index = indices.pop(request)
                try:
                    with out_of_memory_advice(_MEMORY_ADVICE):
                        request.check()
                except SpecDecError as error:
                    if not on_error:
                        raise
                    if request.number not in failed:  # its other samples may fail too
                        on_error(SpecDecError(f"{request.label}: {error.message}"))
                    failed.add(request.number)
                    request = replace(request, source=[])
                given = window[index // samples]
                check = partial(preprocessor.warnings, given)
                early[index] = results(request, preprocessor.tokenizer, check)
                on_finish(request, given, early[index])
                while turn in early:
                    yield from early.pop(turn)
                    turn += 1


def rescore_inputs(
    engine: Engine, preprocessor: Preprocessor, inputs: Iterable[tuple[Input, Input]]
) -> Iterator[Scored]:
    """From each source with its target, in their order."""
    remaining = (preprocessor.pair(source, target.text) for source, target in inputs)
    while window := list(islice(remaining, _RESCORED_WINDOW)):
        with out_of_memory_advice(
            f"lower {option('max_source_tokens')}, or use a smaller {option('dtype')}"
        ):
            found = engine.rescore([pair for pair, _ in window])
        for (pair, truncated), log_probs in zip(window, found, strict=True):
            yield Scored(token_ids=pair.target[1:], log_probs=log_probs, source_truncated=truncated)


def _request_or_blank(
    engine: Engine,
    preprocessor: Preprocessor,
    given: Input,
    on_error: Callable[[SpecDecError], object] | None,
) -> Request:
    try:
        if given.problem:
            raise SpecDecError(given.problem)
        if given.hint:
            engine.drafter.check_hint(preprocessor.options)
        return preprocessor.request(given)
    except SpecDecError as error:
        if not on_error:
            raise
        on_error(error)
        return preprocessor.blank_request(given)


def _is_list_like(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _inputs(
    texts: Iterable[str], for_each: Mapping[str, Iterable[str | None]], preprocessor: Preprocessor
) -> Iterator[Input]:
    ended: Any = object()
    columns = {name: iter(values) for name, values in for_each.items()}
    for number, text in enumerate(texts, start=1):
        own = {name: next(column, ended) for name, column in columns.items()}
        if short := [name for name, value in own.items() if value is ended]:
            count = f"{number - 1} {_PLURALS.get(short[0], 'languages')}"
            raise SpecDecError(f"{short[0]} has {count}, but there are more texts")
        given = Input(f"input {number}", text, **own, number=number - 1)
        preprocessor.check(given)
        yield given
    for name, column in columns.items():
        if not isinstance(column, repeat) and next(column, ended) is not ended:
            kind = _PLURALS.get(name, "languages")
            raise SpecDecError(f"{name} has more {kind} than there are texts")
