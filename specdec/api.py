"""The Python API: `load` a model, then `generate`."""

from collections.abc import Generator as Closable
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import torch

from specdec.decoding.drafting import Drafter
from specdec.engine.job import Job, Result
from specdec.engine.models import (
    Models,
    load_models,
    open_verifier,
    warn_of_unapplied_settings,
)
from specdec.engine.prepare import Preparer
from specdec.errors import SpecDecError
from specdec.options import Name, Options, TextFiles
from specdec.text.inputs import Input

Languages = str | Iterable[str | None] | None


def load(
    model: Name,
    *,
    drafter: Name | Drafter[Any] = "copy",
    device: str | torch.device | None = None,
    dtype: str = "float32",
    threads: int | None = None,
    source_dict: Name | None = None,
    target_dict: Name | None = None,
    bpe_model: Name | None = None,
    tokenizer: str | None = None,
) -> "Generator":
    """Load a Hugging Face checkpoint, by hub name or folder, or a fairseq checkpoint's file.

    drafter: "copy", "none", a Spec-Drafter by its name, folder or file, an n-gram file, a smaller
        model with the same vocabulary, or your own `Drafter`.
    device: "cpu", "cuda" or "cuda:N"; by default the GPU if there is one.
    dtype: "float32", "bfloat16", "float16" or, on a CPU, "int8".
    threads: sets PyTorch's thread count, for the whole process. Without it, none is changed.
    source_dict, target_dict, bpe_model: a fairseq checkpoint's files, if they are not beside it.
    tokenizer: "moses" or "none", for a fairseq checkpoint.
    """
    text_files = TextFiles(
        source_dict=source_dict, target_dict=target_dict, bpe_model=bpe_model, tokenizer=tokenizer
    )
    checkpoint = open_verifier(model, text_files)
    models = load_models(checkpoint, drafter, device, dtype, threads)
    warn_of_unapplied_settings(checkpoint)
    return Generator(models)


class Generator:
    """A loaded verifier and its drafter. `specdec.load` makes one, and threads can share it."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def generate(
        self,
        texts: Iterable[str],
        *,
        source_lang: Languages = None,
        target_lang: Languages = None,
        **options: Any,
    ) -> list[Result]:
        """One `Result` for each text, in order; with `num_samples` or `nbest`, that many.

        A language is one code for all texts, or a list with one for each. The other options are
        the flags of `specdec generate`:

        input: prefix, max_source_tokens, target_prefix
        beam search: beam, nbest, length_penalty, early_stopping
        speculation: block_size, beta, tau, batch_size, batch_tokens
        sampling: sample, temperature, top_k, top_p, lenience, seed, num_samples
        logit rules: max_new_tokens, min_new_tokens, no_repeat_ngram_size, repetition_penalty,
            forced_bos_token_id, forced_eos_token_id, bad_words_ids, suppress_tokens,
            begin_suppress_tokens
        """
        job, inputs = self._plan(texts, source_lang, target_lang, options)
        return list(job.run(list(inputs)))  # a bad input fails before any work is done

    def generate_iter(
        self,
        texts: Iterable[str],
        *,
        source_lang: Languages = None,
        target_lang: Languages = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Like `generate`, but reads and yields as it goes, so memory stays bounded."""
        job, inputs = self._plan(texts, source_lang, target_lang, options)
        return job.run(inputs)

    def stream(
        self,
        text: str,
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        **options: Any,
    ) -> Closable[str, None, None]:
        """One text's output in pieces, as passes accept it. They join to `generate`'s text.

        It works only while it is asked for the next piece, and `close()` frees its memory.
        """
        named = {**options, "source_lang": source_lang, "target_lang": target_lang}
        preparer = Preparer(self._models.checkpoint, Options.from_keywords(named))
        if preparer.options.outputs_each > 1:
            raise SpecDecError("stream gives one output, so it takes no num_samples or nbest")
        return Job(self._models, preparer).stream(Input("the text", text))

    def _plan(
        self,
        texts: Iterable[str],
        source_lang: Languages,
        target_lang: Languages,
        keywords: Mapping[str, Any],
    ) -> tuple[Job, Iterator[Input]]:
        if not _is_list_like(texts):
            raise SpecDecError(
                f"generate takes a list of strings, not a {type(texts).__name__}; "
                "put a single text in a list"
            )
        languages = {"source_lang": source_lang, "target_lang": target_lang}
        for_each: dict[str, Any] = {k: v for k, v in languages.items() if _is_list_like(v)}
        for_all = {name: code for name, code in languages.items() if name not in for_each}
        preparer = Preparer(self._models.checkpoint, Options.from_keywords({**keywords, **for_all}))
        return Job(self._models, preparer), _inputs(texts, for_each, preparer)


def _is_list_like(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _inputs(
    texts: Iterable[str], languages: Mapping[str, Iterable[str | None]], preparer: Preparer
) -> Iterator[Input]:
    ended: Any = object()
    columns = {name: iter(codes) for name, codes in languages.items()}
    for number, text in enumerate(texts, start=1):
        codes = {name: next(column, ended) for name, column in columns.items()}
        if short := [name for name, code in codes.items() if code is ended]:
            raise SpecDecError(f"{short[0]} has {number - 1} languages, but there are more texts")
        given = Input(f"input {number}", text, **codes, number=number - 1)
        preparer.check(given)
        yield given
    if long := [name for name, column in columns.items() if next(column, ended) is not ended]:
        raise SpecDecError(f"{long[0]} has more languages than there are texts")
