"""The Python API: `load` a model, then `translate`, `summarize` or `generate`."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from collections.abc import Generator as Closable
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from specdec.arguments import ForEach, check_is_list, inputs_of, is_list_like
from specdec.decoding.logit_rules import LogitRules
from specdec.documents import formats
from specdec.documents.formats.files import DocumentFile
from specdec.documents.result import DocumentResult
from specdec.drafters.choice import DrafterChoice, choose_drafter
from specdec.drafters.custom import Drafter
from specdec.drafters.task import Task
from specdec.engine.costs import is_worth_timing
from specdec.engine.engine import Engine, Times
from specdec.engine.serving import serving
from specdec.errors import SpecDecError
from specdec.io.reading import Input
from specdec.job import Inputs, Job, OnError, Progress
from specdec.loaders.huggingface import Checkpoint
from specdec.loaders.opening import (
    AnyCheckpoint,
    commit_of,
    open_verifier,
    warn_of_unapplied_settings,
)
from specdec.loaders.origins import InMemory
from specdec.model.backend import Backend, choose_device
from specdec.options import Name, Options, TextFiles
from specdec.postprocess import Result, Scored
from specdec.preprocess import Preprocessor, Source
from specdec.projects.result import FileResult

if TYPE_CHECKING:  # imported late, so that `generate` does not wait for their libraries
    from specdec.documents.glossary import Glossary
    from specdec.documents.summary import Summarizer
    from specdec.documents.translation import Translator

logger = logging.getLogger(__name__)

AnyDrafter = Name | Drafter[Any] | DrafterChoice
# Options, or the keywords of `generate` that make them.
AnyOptions = Options | Mapping[str, Any]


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
    files: dict[str, Any]
    files = {"source_dict": source_dict, "target_dict": target_dict, "bpe_model": bpe_model}
    how: dict[str, Any] = {"drafter": drafter, "device": device, "dtype": dtype, "threads": threads}
    if isinstance(model, torch.nn.Module):
        if named := [name for name, v in (files | {"revision": revision}).items() if v is not None]:
            raise SpecDecError(f"a model that is in memory takes no {named[0]}")
        with closing(InMemory(model, tokenizer)) as origin:
            return Generator.open(Checkpoint(origin), **how).load_weights()
    files["tokenizer"] = tokenizer
    checkpoint = open_verifier(model, TextFiles(**files), revision)
    generator = Generator.open(checkpoint, **how).load_weights()
    generator._load_again = partial(load, model, revision=commit_of(checkpoint), **how, **files)
    return generator


class Generator:
    """A verifier and its drafter, from `specdec.load`. Calls from several threads share passes."""

    def __init__(
        self, checkpoint: AnyCheckpoint, drafter: AnyDrafter, backend: Backend, threads: int | None
    ) -> None:
        if not isinstance(drafter, DrafterChoice):
            drafter = choose_drafter(drafter, checkpoint)
        self.checkpoint, self.drafter, self.backend = checkpoint, drafter, backend
        self._new_engine: Callable[[DrafterChoice], Engine] = lambda choice: Engine.load(
            checkpoint, choice, backend, threads
        )
        self._loaded: Engine | None = None
        self._load_again: Callable[[], Generator] | None = None

    @classmethod
    def open(
        cls,
        checkpoint: AnyCheckpoint,
        drafter: AnyDrafter = "auto",
        device: str | torch.device | None = None,
        dtype: str = "float32",
        threads: int | None = None,
        default_gpu: int | None = None,
    ) -> "Generator":
        """Like `load`, but no weights load before the first pass, so mistakes are found at once."""
        backend = Backend.choose(choose_device(device, dtype, default_gpu), dtype)
        return cls(checkpoint, drafter, backend, threads)

    def load_weights(self, options: Options | None = None) -> "Generator":
        """Load now, and warn of the checkpoint's settings that these options leave unapplied.

        Call this before threads share the Generator.
        """
        _ = self._engine
        warn_of_unapplied_settings(self.checkpoint, options)
        return self

    @property
    def _engine(self) -> Engine:
        if self._loaded is None:
            self._loaded = self._new_engine(self.drafter)
            self._new_engine = self._loaded.with_drafter  # drop the reference to a parent Generator
        return self._loaded

    def with_drafter(self, drafter: AnyDrafter) -> "Generator":
        """Another Generator on the same weights. Its drafter loads now if the weights have."""
        other = Generator(self.checkpoint, drafter, self.backend, None)
        other._new_engine = lambda choice: self._engine.with_drafter(choice)
        if self._loaded:
            _ = other._engine
        return other

    def __reduce__(self) -> tuple[Callable[[], "Generator"], tuple[()]]:
        """A pickle holds the arguments of `load` and no weights, so unpickling loads them."""
        if self._load_again is None:
            raise SpecDecError(
                "only a Generator that was loaded by a name or a path can be pickled"
            )
        return self._load_again, ()

    def __copy__(self) -> "Generator":
        return self

    def submit(
        self,
        inputs: Inputs,
        options: AnyOptions,
        progress: Progress | None = None,
        on_error: OnError | None = None,
        **extras: Any,
    ) -> Job:
        """Check the options, and make a job. A list of inputs is checked now, an iterator as read.

        With `on_error`, an input that fails is reported to that function, and gets empty outputs.
        The extras are:

        cuts: cut a long source to the length that the model was trained on, and do not refuse it.
        traces: keep each pass's draft, for `Finished.trace`. Beam search keeps none.
        keeps_states: give each output the verifier's states.
        streams: for `Job.pieces`.
        ranks_like_fairseq, log_prob_temperature: rank beams and report scores as fairseq does.
        """
        check_is_list("submit", inputs)
        call = self._call(options, **extras)
        return Job(lambda: self._engine, self.drafter, call, inputs, progress, on_error)

    def check(self, options: AnyOptions, inputs: Iterable[Input] = (), cuts: bool = False) -> None:
        """Refuse bad options, languages and long sources as a job would, without decoding."""
        call = self._call(options, cuts=cuts)
        for given in inputs:
            call.check_length(given)

    def tokenize(
        self, inputs: Iterable[Input | Source], options: AnyOptions, cuts: bool = False
    ) -> list[Source]:
        return list(map(self._call(options, cuts=cuts).source, inputs))

    def logit_rules(self, options: AnyOptions) -> LogitRules:
        return self._call(options).default_rules()

    def task(self, options: AnyOptions) -> Task:
        """The task that these options ask for, as a trained drafter records it."""
        return self._call(options).task()

    def drafters_for(
        self, inputs: Iterable[Input | Source], options: AnyOptions
    ) -> dict[str, bool]:
        """The names of the drafters that may serve these inputs, and whether each is trained."""
        requests = list(map(self._call(options, cuts=True).request, inputs))
        serving = self.drafter.serving(requests, self.backend)
        return {each.name: each.fits is not None for each in serving}

    def translate(
        self,
        text: str | bytes,
        *,
        format: str = "text",
        column: str | Sequence[str] | None = None,
        glossary: Name | Mapping[str, str] | None = None,
        **options: Any,
    ) -> DocumentResult:
        """Translate a document of any length, and keep its markup and placeholders.

        text: a string, or a file's bytes. For bytes, the result's `data` is the translated file.
        format: "text", "markdown", "html", "srt", "vtt", "po", "csv", "json", "arb", "xliff",
            "android", "properties" or, only for bytes, "docx", "pptx" or "xlsx".
        column: for "csv", the name of the column to translate, or a list of them.
        glossary: terms and their translations, as a dict or a file with a tab between the two.
        The other options are `generate`'s, such as `source_lang` and `target_lang`.
        """
        from specdec.documents.glossary import Glossary

        translator = self.translator(options, Glossary.of(glossary))
        text, file = _opened(text, format)
        document = translator.parse(text, format, _columns(column), file.encoding if file else None)
        result = translator.translate(document, self.decoder())
        if not file:
            return result
        text = "" if document.format.container else result.text
        return replace(result, text=text, data=file.encoded(result.text))

    def translate_files(
        self,
        path: Name,
        output: Name,
        *,
        target_lang: str | Sequence[str] | None = None,
        format: str | None = None,
        column: str | Sequence[str] | None = None,
        glossary: Name | Mapping[str, str] | None = None,
        encoding: str | None = None,
        overwrite: bool = False,
        adopt: bool = False,
        **options: Any,
    ) -> list[FileResult]:
        """Translate a file or a folder. A second call updates the outputs, and keeps corrections.

        target_lang: a code, or a list of codes. For several, `output` holds "{lang}".
        format: by default each file's extension gives it. In a folder it selects the files.
        overwrite: replace an output that has no record. `adopt` keeps it, and starts its record.
        The other options are `translate`'s. For one file in one language an error is raised.
        Otherwise it is logged and is in that file's result, and the other files go on.
        """
        from specdec.projects.outputs import warn_of_replaced
        from specdec.projects.project import FileOptions, Project
        from specdec.projects.tree import languages_in

        if not all(isinstance(each, str | os.PathLike) for each in (path, output)):
            raise SpecDecError("translate_files takes two paths; for a text, use translate")
        files = FileOptions(
            format=format,
            columns=_columns(column),
            glossary=glossary,
            encoding=encoding,
            overwrite=overwrite,
            adopt=adopt,
        )
        paths, languages = (os.fspath(path), os.fspath(output)), languages_in(target_lang)
        results = list(Project(self, *paths, languages, self._checked(options), files).run())
        for result in results:
            if result.status == "failed":
                logger.error("%s", result.error)
            warn_of_replaced(result)
        return results

    def summarize(
        self, text: str | bytes, *, format: str = "text", **options: Any
    ) -> DocumentResult:
        """Summarize a document of any length. The options are `generate`'s.

        format: "text", "markdown", "html", "srt", "vtt" or "docx". The summary is plain text.
        """
        if format not in formats.PROSE:
            raise SpecDecError(f"summarize takes {', '.join(formats.PROSE)}, not {format!r}")
        summarizer = self.summarizer(options)
        document = summarizer.parse(_opened(text, format)[0], format)
        return summarizer.summarize(document, self.decoder())

    def translator(self, options: AnyOptions, glossary: "Glossary | None" = None) -> "Translator":
        """For `translate` in steps: parse documents, which needs no weights, and translate them."""
        from specdec.documents.translation import Translator

        return Translator(self.checkpoint, self._checked(options), glossary)

    def summarizer(self, options: AnyOptions) -> "Summarizer":
        from specdec.documents.summary import Summarizer

        return Summarizer(self.checkpoint, self._checked(options))

    def decoder(self, progress: Progress | None = None) -> Callable[..., Job]:
        """The function with which a translator or a summarizer submits each round as a job."""
        return partial(Job, lambda: self._engine, self.drafter, progress=progress)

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

        `acceptance` is an acceptance rule of your own: a function from `Guesses` to a verdict for
        each guess.
        """
        inputs, shared = inputs_of(texts, source_lang, target_lang, hint, options)
        return list(self.submit(list(inputs), shared))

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
        return iter(self.submit(*inputs_of(texts, source_lang, target_lang, hint, options)))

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
        shared = self._checked({**options, "source_lang": source_lang, "target_lang": target_lang})
        if shared.outputs_each > 1:
            raise SpecDecError("stream gives one output, so it takes no num_samples or nbest")
        return self.submit([Input("the text", text, hint=hint)], shared, streams=True).pieces()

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
        if not (is_list_like(sources) and is_list_like(targets)):
            raise SpecDecError("rescore takes two lists of strings")
        inputs, shared = inputs_of(sources, source_lang, target_lang, None, options)
        job = self.submit(given := list(inputs), shared)
        wanted = [Input(f"target {number}", text).text for number, text in enumerate(targets, 1)]
        if len(given) != len(wanted):
            raise SpecDecError(f"there are {len(given)} sources and {len(wanted)} targets")
        return list(job.scores(wanted))

    def serving(self, *others: "Generator") -> AbstractContextManager[None]:
        """Within the block, one thread runs all passes, so callers share its compute threads.

        Each of the `others` gets such a thread too, and all share the cores and one memory budget.
        """
        return serving([each._engine for each in (self, *others)])

    @property
    def seconds_since_a_step(self) -> float:
        """Within `serving`: for how long a step has run. Infinite if the thread has ended."""
        return time.monotonic() - self._engine.heartbeat

    def take_times(self) -> Times:
        """Where the time has gone since this was last called."""
        times, self._engine.times = self._engine.times, Times()
        return times

    def drafters_used(self) -> str | None:
        """In words, what `auto` has drafted with so far. None for any other drafter."""
        return self._engine.drafters_used()

    @property
    def is_tiny(self) -> bool:
        """Whether a pass is so short that neither int8 nor a trained drafter would shorten it."""
        return not is_worth_timing(self.checkpoint.config)

    @property
    def graphs_recorded(self) -> int:
        """The number of CUDA graphs recorded. If it grows, a timing includes a recording."""
        return self._engine.graphs.recordings

    @property
    def threads(self) -> int:
        return self._engine.threads

    def _checked(self, options: AnyOptions) -> Options:
        options = options if isinstance(options, Options) else Options.from_keywords(options)
        self.drafter.check(options)
        return options

    def _call(self, options: AnyOptions, **extras: Any) -> Preprocessor:
        return Preprocessor(self.checkpoint, self._checked(options), **extras)


def _columns(column: Any) -> Sequence[str]:
    return column or () if isinstance(column, list | tuple | None) else [column]


def _opened(source: str | bytes, format: str) -> tuple[str, DocumentFile | None]:
    is_binary = formats.format_named(format).container
    if isinstance(source, bytes):
        return (file := DocumentFile.of("the document", source, format)).text, file
    if is_binary:
        raise SpecDecError(f"a {format} document must be given as its file's bytes")
    return source, None
