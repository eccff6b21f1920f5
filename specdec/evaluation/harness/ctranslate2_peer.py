"""CTranslate2 as a system of the harness: greedy, sampled or with beams."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ctranslate2

from specdec.errors import SpecDecError
from specdec.evaluation.harness import Measurement, Setup
from specdec.options import TextFiles


def convert(
    model: str, folder: str, text_files: TextFiles | None = None, commit: str | None = None
) -> None:
    from transformers.utils.logging import disable_progress_bar

    if Path(model).expanduser().is_file():
        _convert_fairseq(model, folder, text_files)
        return

    class Converter(ctranslate2.converters.TransformersConverter):
        def load_model(self, *arguments: Any, **settings: Any) -> Any:
            loaded = super().load_model(*arguments, **settings)
            # The converter reads settings that transformers no longer saves.
            loaded.config.normalize_embedding = loaded.config.model_type in ("bart", "mbart")
            loaded.config.normalize_before = loaded.config.model_type in ("mbart", "pegasus")
            return loaded

    disable_progress_bar()
    Converter(model, revision=commit).convert(folder, force=True)


def _convert_fairseq(model: str, folder: str, text_files: TextFiles | None) -> None:
    from specdec.loaders.opening import open_verifier

    checkpoint = open_verifier(model, text_files)
    languages = checkpoint.languages or ("source", "target")
    with TemporaryDirectory() as data:
        for language, dictionary in zip(languages, checkpoint.dictionaries(), strict=True):
            dictionary.write(Path(data, f"dict.{language}.txt"))
        converter = ctranslate2.converters.FairseqConverter(checkpoint.name, data, *languages)
        converter.convert(folder, force=True)
    config = Path(folder, "config.json")  # our sources have their EOS already
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"add_source_eos": False}))


class Runner:
    def __init__(self, setup: Setup, folder: str) -> None:
        self.rules = rules = setup.rules
        if rules.begin_suppress_tokens:
            raise SpecDecError("it has no way to apply begin_suppress_tokens")
        self.search: dict[str, float] = {"beam_size": 1}
        if beams := setup.beams:  # CTranslate2 always stops early, as fairseq does
            self.search = {"beam_size": beams.size, "length_penalty": beams.length_penalty}
        if (options := setup.options).is_random:
            ctranslate2.set_random_seed((options.seed or 0) % 2**32)
            self.search |= {
                "sampling_temperature": options.temperature or 1.0,
                "sampling_topk": options.top_k or 0,
                "sampling_topp": options.top_p or 1.0,
            }
        self.translator = load_translator(folder, setup.device, setup.dtype, setup.threads)
        self.source_pieces = _vocabulary(Path(folder), "source")
        self.pieces = _vocabulary(Path(folder), "target")
        self.ids = {piece: token for token, piece in reversed(list(enumerate(self.pieces)))}

        # A model converted with no start token (mBART's is its language) takes it as a prefix.
        config = json.loads((Path(folder) / "config.json").read_bytes())
        self.start = [rules.start_token] if config["decoder_start_token"] is None else []
        self.first = [] if rules.forced_first_token is None else [rules.forced_first_token]
        # CTranslate2's Marian models have no pad token, so skip the bad word that bans it.
        banned = [*rules.bad_words_ids, *((token,) for token in rules.suppress_tokens)]
        self.banned = [self._spell(word) for word in banned if max(word) < len(self.pieces)]

    def __call__(self, sources: list[list[int]]) -> Measurement:
        rules, prefix = self.rules, self._spell([*self.start, *self.first])
        results = self.translator.translate_batch(
            [[self.source_pieces[token] for token in source] for source in sources],
            target_prefix=[prefix] * len(sources) if prefix else None,
            max_input_length=0,
            max_decoding_length=rules.max_new_tokens,
            min_decoding_length=min(rules.min_new_tokens, rules.max_new_tokens),
            no_repeat_ngram_size=rules.no_repeat_ngram_size,
            repetition_penalty=rules.repetition_penalty,
            suppress_sequences=self.banned or None,
            end_token=list(rules.eos_tokens),
            return_end_token=True,
            **self.search,
        )
        return Measurement.of([self._output(result.hypotheses[0]) for result in results])

    def _spell(self, tokens: list[int] | tuple[int, ...]) -> list[str]:
        return [self.pieces[token] for token in tokens]

    def _output(self, pieces: list[str]) -> list[int]:
        tokens = [self.ids[piece] for piece in pieces]
        # CTranslate2 cannot force the last token. It still ran that pass, so the timing is fair.
        if len(tokens) == self.rules.max_new_tokens and self.rules.forced_last_token is not None:
            tokens[-1] = self.rules.forced_last_token
        return tokens


def load_translator(folder: str, device: str, dtype: str, threads: int) -> ctranslate2.Translator:
    """Load the model on a temporary thread, so that its OpenMP threads end with it.

    With more OpenMP threads than cores, libgomp's threads sleep between operators instead of
    spinning, which makes CTranslate2 several times slower.
    """
    device, _, index = device.partition(":")
    with ThreadPoolExecutor(1) as loader:
        return loader.submit(
            ctranslate2.Translator,
            folder,
            device,
            device_index=int(index or 0),
            compute_type=dtype,
            intra_threads=threads,
        ).result()


def _vocabulary(folder: Path, side: str) -> list[str]:
    shared = folder / "shared_vocabulary.json"
    return json.loads(
        (shared if shared.exists() else folder / f"{side}_vocabulary.json").read_bytes()
    )
