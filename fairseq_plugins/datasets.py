"""Wrappers around fairseq's sentence pairs, which give batches what the plugin needs."""

from typing import Any

import torch
from fairseq.data import BaseWrapperDataset
from torch.nn.utils.rnn import pad_sequence

from specdec.training.distillation.states import StoredStates


class _Wrapper(BaseWrapperDataset):
    """Passes on the two methods that fairseq's wrapper leaves out."""

    def filter_indices_by_size(self, indices: Any, max_sizes: Any) -> Any:
        return self.dataset.filter_indices_by_size(indices, max_sizes)

    def num_tokens_vec(self, indices: Any) -> Any:
        return self.dataset.num_tokens_vec(indices)


class NumberedLines(_Wrapper):
    """Remembers the line numbers of its last batch, which fairseq-interactive does not pass on."""

    def __init__(self, dataset: Any, first: int) -> None:
        super().__init__(dataset)
        self.first, self.end = first, first + len(dataset)
        self.last_batch: list[int] = []

    def collater(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        batch = self.dataset.collater(examples)
        self.last_batch = (batch["id"] + self.first).tolist() if batch else []
        return batch


class PairsWithLengths(_Wrapper):
    """Gives lengths, because fairseq's pad id may be a real token of the verifier's (T5's EOS)."""

    def collater(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        if not examples:
            return {}
        sources = [example["source"] for example in examples]
        targets = [example["target"] for example in examples]
        return {
            "id": torch.tensor([example["id"] for example in examples]),
            "nsentences": len(examples),
            "ntokens": sum(map(len, targets)),
            "source": torch.cat(sources),
            "source_lengths": [len(source) for source in sources],
            "target": pad_sequence(targets, batch_first=True),
            "target_lengths": torch.tensor([len(target) for target in targets]),
        }


class PairsWithStates(_Wrapper):
    """Adds the verifier's stored states. If there are none, the criterion computes them."""

    def __init__(self, dataset: Any, states: StoredStates | None) -> None:
        super().__init__(dataset)
        self.states = states

    def collater(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        if not examples:
            return {}
        states = self.states and [
            self.states.read(int(each["id"]), len(each["source"]) + len(each["target"]))
            for each in examples
        ]
        return {
            "id": torch.tensor([example["id"] for example in examples]),
            "nsentences": len(examples),
            "ntokens": sum(len(example["target"]) for example in examples),
            "sources": [example["source"] for example in examples],
            "targets": [example["target"] for example in examples],
            "states": states,
        }
