"""Compile the Triton kernels with no GPU: `python compiling.py ARCHITECTURE FOLDER [DTYPE ...]`.

It decodes with models of real widths, so each kernel gets the arguments that decoding gives it.
It prints, as JSON, the most shared memory that each kernel needs in each precision. Triton's
interpreter must be off, which is why this is a process of its own.
"""

import json
import os
import sys
from pathlib import Path

import torch
import triton
from document_tools import T5
from gpu_tools import BIDIRECTIONAL, CAPTIONS, DRAFTER, VERIFIER, soft_copying_drafter
from tiny import save_tiny
from triton.backends.compiler import GPUTarget

import specdec
from specdec.kernels.gpu_linear import linear
from specdec.options import FLOATS


class Driver:
    """What Triton asks of a GPU in order to compile for it."""

    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main(architecture, folder, *precisions):
    triton.runtime.driver.set_active(Driver(int(architecture)))
    os.environ["SPECDEC_SIMULATE_GPU"] = "1"
    rules = {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2, "bad_words_ids": [[5, 6]]}
    # Triton compiles an argument of 1 as a constant. Marian's rules have such a word.
    ones = {"no_repeat_ngram_size": 1, "bad_words_ids": [[5]]}
    widest = save_tiny("t5-gated", Path(folder, "widest"), d_kv=128, num_heads=1)
    cases = [
        (T5, "t5-small.en-de", {"target_lang": "de", "block_size": 15, **rules}, CAPTIONS[0] * 3),
        (VERIFIER, DRAFTER, ones, CAPTIONS[0]),
        (VERIFIER, soft_copying_drafter(Path(folder, "copying.pt")), {"block_size": 8}, "A dog."),
        (VERIFIER, BIDIRECTIONAL, {"block_size": 8}, "A dog."),
        (widest, "none", {"beam": 4, **ones}, "A dog."),
    ]
    shared = {dtype: {} for dtype in precisions or FLOATS}
    for dtype, found in shared.items():

        def compile_only(kernel, grid, arguments, constants, found=found):
            compiled = kernel.warmup(*arguments, grid=grid, **constants)
            assert compiled.asm["cubin"]
            found[kernel.__name__] = max(found.get(kernel.__name__, 0), compiled.metadata.shared)

        for model, drafter, options, text in cases:
            generator = specdec.load(model, drafter=drafter, dtype=dtype)
            generator.backend.fusion.dry_run = compile_only
            generator.generate([text], min_new_tokens=17, max_new_tokens=40, **options)
        # Only models on a real GPU have this layer.
        with generator.backend.fusion.active(checks=False):
            for rows in (1, 9, 32, 64):
                linear(torch.zeros(rows, 768), torch.zeros(512, 768), None)
    print(json.dumps(shared))


if __name__ == "__main__":
    main(*sys.argv[1:])
