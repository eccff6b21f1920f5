"""For the tests of the GPU's code. They need no fairseq, and use a GPU where there is one."""

import pytest
import torch
from huggingface_hub import constants
from tiny import DATA

PAIR = DATA.parent / "checkpoints" / "multi30k.en-de"
VERIFIER, DRAFTER = PAIR / "verifier.pt", PAIR / "drafter.pt"
BIDIRECTIONAL = PAIR / "bidirectional.pt"
CAPTIONS = (DATA / "captions.en").read_text("utf-8").splitlines()
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

downloads = pytest.mark.skipif(constants.HF_HUB_OFFLINE, reason="downloads t5-small")


def soft_copying_drafter(path):
    """The bidirectional drafter, with a random soft copy added to its masks."""
    checkpoint = torch.load(BIDIRECTIONAL, weights_only=False)
    checkpoint["cfg"]["model"].src_embedding_copy = True
    query = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)) / 20
    checkpoint["model"]["drafter.copy_query.weight"] = query
    torch.save(checkpoint, path)
    return path
