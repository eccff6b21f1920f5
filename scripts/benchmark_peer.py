"""CTranslate2 from text to text, for the manual's tables of rescoring and of the server.

As a script, it serves a converted model: benchmark_peer.py MODEL FOLDER THREADS
"""

import asyncio
import socket
import sys
from typing import Any

from transformers import AutoTokenizer

from specdec.evaluation.harness import Measurement, System
from specdec.evaluation.harness.ctranslate2_peer import load_translator


def scorer(model: str, folder: str, threads: int, batch_tokens: int) -> System:
    translator = load_translator(folder, "cpu", "int8", threads)
    tokenize = AutoTokenizer.from_pretrained(model).tokenize

    def score(pairs: list[tuple[str, str]]) -> Measurement:
        sources = [tokenize(source, add_special_tokens=True) for source, _ in pairs]
        targets = [tokenize(target) for _, target in pairs]
        found = translator.score_batch(
            sources, targets, max_batch_size=batch_tokens, batch_type="tokens"
        )
        return Measurement.of([each.log_probs for each in found])

    return score


def serve(model: str, folder: str, threads: str) -> None:
    """Whenever the model is free, it takes all waiting requests as a batch."""
    import uvicorn
    from fastapi import FastAPI

    translate = load_translator(folder, "cpu", "int8", int(threads)).translate_batch
    tokenizer, app, lock = AutoTokenizer.from_pretrained(model), FastAPI(), asyncio.Lock()
    waiting: list[dict[str, Any]] = []

    @app.post("/v1/completions")
    async def complete(body: dict[str, Any]) -> dict[str, Any]:
        job = {"source": tokenizer.tokenize(body["prompt"], add_special_tokens=True)}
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
        choice = {"text": tokenizer.convert_tokens_to_string(job["output"])}
        return {"choices": [choice], "usage": {"completion_tokens": len(job["output"]) + 1}}

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


if __name__ == "__main__":
    serve(*sys.argv[1:])
