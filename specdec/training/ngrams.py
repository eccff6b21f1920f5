"""The outputs that an n-gram drafter is counted from."""

from collections.abc import Iterator

from specdec.errors import SpecDecError
from specdec.loaders.opening import AnyCheckpoint
from specdec.text.reading import LineReader
from specdec.training.distillation.finished import FinishedFolder


def outputs_in_text(checkpoint: AnyCheckpoint, reader: LineReader) -> Iterator[list[int]]:
    """Each line that is not blank, as if the model had written it."""
    rules, size = checkpoint.rules, checkpoint.config.decoder.vocab_size
    opening = [] if rules.forced_first_token is None else [rules.forced_first_token]
    for lines in reader.arrivals():
        texts = [line for _, line in lines if line.strip()]
        for tokens in checkpoint.tokenizer.encode_outputs(texts) if texts else []:
            # A tokenizer can know tokens that its model lacks.
            yield [*opening, *(token for token in tokens if token < size), rules.eos_tokens[0]]


def distilled_outputs(checkpoint: AnyCheckpoint, folder: FinishedFolder) -> Iterator[list[int]]:
    """Those of the training splits."""
    size = checkpoint.config.decoder.vocab_size
    for _, outputs in folder.train:
        for index in range(len(outputs)):
            tokens = outputs[index]
            if not all(0 <= token < size for token in tokens):
                raise SpecDecError(f"output {index + 1} in {folder.path} is damaged")
            if len(tokens) > 1:  # a blank line is stored as a bare EOS
                yield tokens
