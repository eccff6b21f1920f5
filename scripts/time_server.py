#!/usr/bin/env python3
"""Measure `specdec serve`: with 1 to 64 clients beside CTranslate2, or in a soak test."""

import argparse
import asyncio
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import requests

import specdec
from specdec.timing import in_turns

PREFIX, LONGEST = "translate English to German: ", 200
# How many lines each number of clients shares.
LINES = {1: 32, 4: 48, 16: 96, 64: 256}


@contextmanager
def started(*arguments: object) -> Iterator[str]:
    """The URL of a server that names it on stderr."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            yield next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+", line)))
        finally:
            server.terminate()
            print(server.stderr.read(), end="", file=sys.stderr)


def ours(flags: argparse.Namespace, *more: object) -> Any:
    hardware = "--dtype", "int8", "--threads", flags.threads
    return started("-m", "specdec", "serve", flags.model, "--port", 0, *hardware, *more)


def peer(flags: argparse.Namespace, _: list[str]) -> None:
    """CTranslate2 behind FastAPI. Whenever it is free, it takes all waiting requests as a batch."""
    import uvicorn
    from fastapi import FastAPI
    from transformers import AutoTokenizer

    from specdec.evaluation.bench.ctranslate2_peer import convert, load_translator

    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as converter:
        converter.submit(convert, flags.model, f"{folder}/model").result()
        model = load_translator(f"{folder}/model", "cpu", "int8", flags.threads)
    tokenizer, app, lock = AutoTokenizer.from_pretrained(flags.model), FastAPI(), asyncio.Lock()
    translate = partial(model.translate_batch, beam_size=1, max_decoding_length=LONGEST)
    waiting: list[dict[str, Any]] = []

    @app.post("/v1/completions")
    async def complete(body: dict[str, Any]) -> dict[str, Any]:
        waiting.append(
            job := {"source": tokenizer.tokenize(body["prompt"], add_special_tokens=True)}
        )
        while "output" not in job:
            if lock.locked():
                await asyncio.sleep(0.01)
                continue
            async with lock:
                batch, waiting[:] = waiting[:], []
                results = await asyncio.to_thread(translate, [each["source"] for each in batch])
                for each, result in zip(batch, results, strict=True):
                    each["output"] = result.hypotheses[0]
        choice = {"text": tokenizer.convert_tokens_to_string(job["output"])}
        return {"choices": [choice], "usage": {"completion_tokens": len(job["output"]) + 1}}

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])


def load(flags: argparse.Namespace, lines: list[str]) -> None:
    def ask(url: str, line: str) -> tuple[float, int]:
        began, body = time.perf_counter(), {"model": flags.model, "prompt": PREFIX + line}
        answer = requests.post(f"{url}/v1/completions", json=body | {"max_tokens": LONGEST}).json()
        return time.perf_counter() - began, answer["usage"]["completion_tokens"]

    def crowd(url: str, clients: int, own: list[str]) -> list[tuple[float, int]]:
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(partial(ask, url), own))

    def as_a_file(own: list[str]) -> list[tuple[float, int]]:
        results = model.generate(own, prefix=PREFIX, max_new_tokens=LONGEST)
        return [(np.nan, len(result.token_ids)) for result in results]

    model = specdec.load(flags.model, dtype="int8", threads=flags.threads)
    with ExitStack() as stack:
        servers = {
            "specdec": ours(flags),
            "`--drafter none`": ours(flags, "--drafter", "none"),
            "CTranslate2": started(
                __file__, "peer", flags.model, flags.text, "--threads", flags.threads
            ),
        }
        urls = {name: stack.enter_context(server) for name, server in servers.items()}
        for url in urls.values():
            crowd(url, 1, lines[-4:])
        as_a_file(lines[-4:])
        for clients, count in LINES.items():
            systems: dict[str, Any] = {
                name: partial(crowd, url, clients) for name, url in urls.items()
            }
            systems |= {"`generate`": as_a_file} if clients == max(LINES) else {}
            pieces = 4 if clients < 16 else 1
            turns = list(in_turns(systems, [lines[first:count:pieces] for first in range(pieces)]))
            for name in systems:
                seconds, tokens = zip(
                    *(each for turn in turns for each in turn[name].result), strict=True
                )
                speed = sum(tokens) / sum(turn[name].seconds for turn in turns)
                p50, p95 = np.percentile(seconds, [50, 95])
                print(f"| {clients} | {name} | {p50:.2f} | {p95:.2f} | {speed:.0f} |", flush=True)


def soak(flags: argparse.Namespace, lines: list[str]) -> None:
    """Of 16 clients' requests, a fifth are malformed and a fifth are abandoned."""

    def client(seed: int) -> Counter[object]:
        rng, statuses = random.Random(seed), Counter[object]()
        while time.monotonic() < end:
            text = " ".join(rng.choices(lines, k=rng.choice([1, 1, 1, 4])))
            path, body = rng.choice(
                [
                    (
                        "translate",
                        {
                            "q": text,
                            "source": "auto",
                            "target": "de",
                            "alternatives": int(rng.random() < 0.1),
                        },
                    ),
                    (
                        "v1/completions",
                        {
                            "model": flags.model,
                            "prompt": PREFIX + text,
                            "stream": rng.random() < 0.5,
                        },
                    ),
                    ("page/work", {"q": text, "target": "fr"}),
                ]
            )
            if rng.random() < 0.2:
                junk: list[Any] = [
                    None,
                    -1,
                    1e99,
                    "",
                    "\0",
                    "\ud800",
                    [],
                    [[]],
                    {},
                    True,
                    "a" * 2**20,
                ]
                body[rng.choice([*body, "n", "seed", "top_p", "format", "source"])] = rng.choice(
                    junk
                )
            patience = rng.uniform(0.001, 0.2) if rng.random() < 0.2 else None
            try:
                statuses[
                    requests.post(f"{url}/{path}", json=body, timeout=patience).status_code
                ] += 1
            except requests.RequestException:
                statuses["left"] += 1
        return statuses

    def metrics(pattern: str) -> list[float]:
        return [
            float(value)
            for value in re.findall(rf"\n{pattern} (\S+)", requests.get(f"{url}/metrics").text)
        ]

    with ours(flags) as url, ThreadPoolExecutor(16) as pool:
        end = time.monotonic() + 60 * flags.minutes
        clients = pool.map(client, range(16))
        for minute in range(1, flags.minutes + 1):
            time.sleep(60)
            print(
                f"minute {minute}: {metrics('process_resident_memory_bytes')[0] / 2**20:.0f} MB",
                flush=True,
            )
        print(dict(sum(clients, Counter[object]())))
        print("500s:", sum(metrics('specdec_request_seconds_count.*"500".')))
        print("still queued:", metrics("specdec_queue_length"))


def main() -> None:
    experiments = {each.__name__: each for each in (load, soak, peer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("model", help="a T5")
    parser.add_argument("text", type=Path, help="English, a sentence a line")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--minutes", type=int, default=10)
    flags = parser.parse_args()
    experiments[flags.experiment](flags, flags.text.read_text("utf-8").strip().split("\n"))


if __name__ == "__main__":
    main()
