"""Rows of unequal length, laid end to end so that no matrix product is spent on padding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class Ragged:
    """Converts between flat [tokens, ...] and padded [rows, longest, ...] tensors."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.shape = (len(lengths), max(lengths))
        self.is_full = min(lengths) == max(lengths)
        # [tokens] each: where the flat tokens lie in the padded tensor.
        if self.is_full:  # made on the device, as a CUDA graph needs
            places = torch.arange(math.prod(self.shape), device=device)
            longest = max(self.shape[1], 1)
            self.rows, self.columns = places // longest, places % longest
        else:
            filled = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
            self.rows, self.columns = filled.nonzero().to(device).unbind(1)

    def pad(self, flat: Tensor) -> Tensor:
        if self.is_full:
            return flat.unflatten(0, self.shape)
        padded = flat.new_zeros(*self.shape, *flat.shape[1:])
        padded[self.rows, self.columns] = flat
        return padded

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self.is_full else padded[self.rows, self.columns]


def padding_bias(lengths: Sequence[int], like: Tensor) -> Tensor | None:
    """Hides each row's padding from attention: [rows, 1, 1, longest], or None if there is none."""
    if min(lengths) == max(lengths):
        return None
    return bias_past(torch.tensor(lengths, device=like.device), max(lengths), like.dtype)


def bias_past(lengths: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """The same from [rows] lengths: [rows, 1, 1, keys]."""
    visible = torch.arange(keys, device=lengths.device) < lengths[:, None]
    return hide_unless(visible, dtype)[:, None, None]


def hide_unless(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)
