"""Count an n-gram drafter from text, or from distilled data."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from specdec.drafters.ngram import Ngrams, serialized
from specdec.errors import SpecDecError
from specdec.io.reading import LineReader
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.opening import AnyCheckpoint
from specdec.training.distillation.folder import FinishedFolder


def write_ngrams(
    file: BinaryIO, checkpoint: AnyCheckpoint, outputs: Iterable[list[int]], order: int
) -> Ngrams:
    target = checkpoint.dictionaries()[1]
    ngrams = Ngrams.count(outputs, order, len(target))
    file.write(serialized(ngrams, digest([target])))
    return ngrams


def distilled_outputs(checkpoint: AnyCheckpoint, folder: FinishedFolder) -> Iterator[list[int]]:
    """The verifier's outputs in the training splits, without the blank ones."""
    size = checkpoint.config.decoder.vocab_size
    for _, outputs in folder.train:
        for index in range(len(outputs)):
            tokens = outputs[index]
            if not all(0 <= token < size for token in tokens):
                raise SpecDecError(f"output {index + 1} in {folder.path} is damaged")
            if len(tokens) > 1:  # a blank line is stored as a bare EOS
                yield tokens


def outputs_in_text(checkpoint: AnyCheckpoint, reader: LineReader) -> Iterator[list[int]]:
    """Tokenize each line that is not blank as if it were the model's output."""
    rules, size = checkpoint.rules, checkpoint.config.decoder.vocab_size
    opening = [] if rules.forced_first_token is None else [rules.forced_first_token]
    for lines in reader.arrivals():
        texts = [line for _, line in lines if line.strip()]
        for tokens in checkpoint.tokenizer.encode_outputs(texts) if texts else []:
            # A tokenizer can know tokens that its model lacks.
            yield [*opening, *(token for token in tokens if token < size), rules.eos_tokens[0]]
