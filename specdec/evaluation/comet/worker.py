"""This script runs in COMET's Python, without specdec. It has JSON on stdin and stdout.

The request has `model`, `samples` and `progress`. The reply has `scores` and `version`, or `error`,
with `damaged` if the environment is to blame.
"""

import json
import logging
import os
import sys
from importlib.metadata import version
from pathlib import Path


def _answer(request: dict) -> dict:
    try:
        import torch
        from comet import load_from_checkpoint  # type: ignore[import-not-found]
        from huggingface_hub import snapshot_download

        comet_version = version("unbabel-comet")
    except Exception as error:
        return {"error": _describe(error), "damaged": True}

    name, step = request["model"], "download"
    try:
        # COMET's own download_model reports every failure as "not supported".
        path = Path(name if os.path.isabs(name) else snapshot_download(name))
        step = "load"
        model = load_from_checkpoint(path / "checkpoints" / "model.ckpt" if path.is_dir() else path)
        if not (model.requires_references() or "ref" in model.hparams.get("input_segments", ())):
            return {"error": f"the COMET model {name} would ignore the references: name another"}
        step = "run"
        gpus = int(torch.cuda.is_available())
        # On Apple silicon, COMET sets a fork context, which PyTorch refuses without workers.
        workers = int(torch.backends.mps.is_available())
        prediction = model.predict(
            request["samples"], gpus=gpus, num_workers=workers, progress_bar=request["progress"]
        )
    except Exception as error:
        return {"error": f"cannot {step} the COMET model {name}: {_describe(error)}"}
    return {"scores": prediction.scores, "version": comet_version}


def _describe(error: Exception) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


if __name__ == "__main__":
    # The libraries print to stdout, so send that to stderr and keep the real stdout for the reply.
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        logging.disable(logging.WARNING)
        json.dump(_answer(json.load(sys.stdin)), replies)
