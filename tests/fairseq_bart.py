"""Put a Hugging Face BART into the files that fairseq's BART comes as."""

import json
import shutil
from argparse import Namespace

import torch
from safetensors.torch import load_file

from specdec.loaders.hub import Snapshot


def write_bpe(source, folder, size):
    """encoder.json, vocab.bpe and dict.txt, whose symbols are not the model's own ids."""
    ids = json.loads((source / "vocab.json").read_text("utf-8"))
    gpt2_ids = {piece: len(ids) - token for piece, token in ids.items()}
    (folder / "encoder.json").write_text(json.dumps(gpt2_ids))
    shutil.copyfile(source / "merges.txt", folder / "vocab.bpe")
    (folder / "dict.txt").write_text("".join(f"{len(ids) - t} 1\n" for t in range(4, size)))


def write_bart(name, folder, arch):
    source = Snapshot(name, ["model.safetensors", "*.json", "merges.txt"]).folder
    stored = load_file(source / "model.safetensors")
    weights = {key.removeprefix("model."): tensor for key, tensor in stored.items()}
    assert not weights.pop("final_logits_bias", torch.zeros(1)).any()
    table = weights.pop("shared.weight", weights.get("decoder.embed_tokens.weight"))
    write_bpe(source, folder, size=len(table))
    # As in fairseq's own BARTs, there is a last row for `<mask>`.
    table = torch.cat([table, table[:1]])
    for stack in ("encoder", "decoder"):
        weights |= {f"{stack}.embed_tokens.weight": table, f"{stack}.version": torch.tensor([3.0])}

    from fairseq.models import ARCH_CONFIG_REGISTRY

    args = Namespace(arch=arch, task="translation", data="/gone", criterion="cross_entropy")
    ARCH_CONFIG_REGISTRY[arch](args)
    del args.no_scale_embedding, args.layernorm_embedding  # as an old checkpoint may lack them
    history = [{"criterion_name": "", "lr_scheduler_state": {}}]
    content = {"args": args, "model": weights, "optimizer_history": history, "extra_state": {}}
    torch.save(content, folder / "model.pt")
    return folder / "model.pt"
