"""The recipes' first stage: split a corpus into subwords, with a new or a given model."""

import argparse
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import sentencepiece

from specdec.errors import SpecDecError, failing_as
from specdec.io.reading import LineReader
from specdec.io.writing import LineWriter
from specdec.loaders.fairseq.tokenizer import read_subwords

SPLITS = ("train", "valid", "test")
MOST_LINES_TO_LEARN_FROM = 4_000_000


def corpus_file(corpus: Path, name: str) -> Path:
    return corpus / f"{name}.gz" if (corpus / f"{name}.gz").exists() else corpus / name


def lines(corpus: Path, name: str) -> Iterator[str]:
    with LineReader(str(corpus_file(corpus, name))) as reader:
        yield from (line for _, line in reader)


def check_alignment(corpus: Path, languages: list[str]) -> None:
    for split in SPLITS:
        counts = {end: sum(1 for _ in lines(corpus, f"{split}.{end}")) for end in languages}
        if len(set(counts.values())) > 1:
            sizes = " and ".join(f"{split}.{end} has {count}" for end, count in counts.items())
            raise SpecDecError(f"the line counts in {corpus} differ: {sizes}")


def learn(corpus: Path, languages: list[str], size: int, model: Path) -> None:
    with model.open("wb") as file, failing_as("cannot learn subwords", RuntimeError):
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line for end in languages for line in lines(corpus, f"train.{end}")),
            model_writer=file,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            input_sentence_size=MOST_LINES_TO_LEARN_FROM,
            minloglevel=2,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="holds {train,valid,test}.LANGUAGE")
    parser.add_argument("output", type=Path, help="gets those files, and the model in model/")
    parser.add_argument("--languages", nargs=2, required=True)
    parser.add_argument("--model", type=Path, help="default: learn one with sentencepiece")
    parser.add_argument("--size", type=int, default=8000, help="of the model that is learned")
    flags = parser.parse_args()

    check_alignment(flags.corpus, flags.languages)
    model_folder = flags.output / "model"
    model_folder.mkdir(parents=True, exist_ok=True)
    if flags.model:
        subwords = read_subwords(flags.model)
        for file in subwords.files:
            shutil.copyfile(file, model_folder / file.name)
    else:
        learn(flags.corpus, flags.languages, flags.size, model_folder / "sentencepiece.bpe.model")
        subwords = read_subwords(model_folder / "sentencepiece.bpe.model")
    for name in [f"{split}.{end}" for split in SPLITS for end in flags.languages]:
        with LineWriter(str(flags.output / name)) as writer:
            for line in lines(flags.corpus, name):
                writer.write(" ".join(subwords.split(line)))


if __name__ == "__main__":
    try:
        main()
    except SpecDecError as error:
        sys.exit(f"error: {error}")
