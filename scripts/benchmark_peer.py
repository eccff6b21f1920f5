"""CTranslate2 from text to text, for the manual's tables of features and of the server.

benchmark_peer.py serve MODEL FOLDER THREADS
benchmark_peer.py generate MODEL FOLDER THREADS PREFIX < lines
"""

import asyncio
import socket
import sys
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from specdec.evaluation.harness import Measurement, System

_BATCH_SIZE, _SCORED_TOKENS = 32, 256


class Peer:
    """Greedy decoding in int8. Its outputs are lists of words."""

    def __init__(self, model: str, folder: str, threads: int | str) -> None:
        # CTranslate2 imports these two if it can, which would slow its start.
        sys.modules.update(dict[str, Any](torch=None, transformers=None))
        from specdec.evaluation.harness.ctranslate2_peer import load_translator

        self.translator = load_translator(folder, "cpu", "int8", int(threads))
        self.tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))

    def pieces(self, text: str, add_special_tokens: bool = True) -> list[str]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).tokens

    def text(self, pieces: list[str]) -> str:
        return self.tokenizer.decode([self.tokenizer.token_to_id(each) or 0 for each in pieces])

    def generate(self, texts: list[str], **rules: Any) -> list[list[str]]:
        found = self.translator.translate_batch(
            list(map(self.pieces, texts)), beam_size=1, max_batch_size=_BATCH_SIZE, **rules
        )
        return [self.text(each.hypotheses[0]).split() for each in found]

    def stream(self, texts: list[str], **rules: Any) -> list[list[str]]:
        def joined(text: str) -> str:
            steps = self.translator.generate_tokens(self.pieces(text), **rules)
            stream = DecodeStream(skip_special_tokens=True)
            return "".join(stream.step(self.tokenizer, step.token_id) or "" for step in steps)

        return [joined(text).split() for text in texts]

    def rescore(self, pairs: list[tuple[str, str]]) -> list[list[float]]:
        sources = [self.pieces(source) for source, _ in pairs]
        targets = [self.pieces(target, add_special_tokens=False) for _, target in pairs]
        found = self.translator.score_batch(
            sources, targets, max_batch_size=_SCORED_TOKENS, batch_type="tokens"
        )
        return [each.log_probs for each in found]


def system(model: str, folder: str, threads: int) -> System:
    """A turn is a method's name, its inputs and its rules."""
    peer = Peer(model, folder, threads)
    return lambda turn: Measurement.of(getattr(peer, turn[0])(turn[1], **turn[2]))


def generate(model: str, folder: str, threads: str, prefix: str) -> None:
    for words in Peer(model, folder, threads).generate([prefix + s.strip() for s in sys.stdin]):
        print(*words)


def serve(model: str, folder: str, threads: str) -> None:
    """Whenever the model is free, it takes all waiting requests as a batch."""
    import uvicorn
    from fastapi import FastAPI

    peer, app, lock = Peer(model, folder, threads), FastAPI(), asyncio.Lock()
    translate = peer.translator.translate_batch
    waiting: list[dict[str, Any]] = []

    @app.post("/v1/completions")
    async def complete(body: dict[str, Any]) -> dict[str, Any]:
        job = {"source": peer.pieces(body["prompt"])}
        waiting.append(job)
        while "output" not in job:
            if lock.locked():
                await asyncio.sleep(0.01)
                continue
            async with lock:
                batch, waiting[:] = waiting[:], []
                sources, most = [each["source"] for each in batch], body["max_tokens"]
                found = await asyncio.to_thread(
                    translate, sources, beam_size=1, max_decoding_length=most
                )
                for each, result in zip(batch, found, strict=True):
                    each["output"] = result.hypotheses[0]
        choice = {"text": peer.text(job["output"])}
        return {"choices": [choice], "usage": {"completion_tokens": len(job["output"]) + 1}}

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
