"""Concurrent clients of the server, beside one batch on the command line."""

import json
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPException
from statistics import median
from time import perf_counter
from urllib.parse import parse_qs, urlsplit

from harness import flags, spread, table
from runner import Failure, Runner
from workload import SMOLLM2, topics, write_prompts

CLIENTS, TOKENS = 32, 64
# Openings that run on, so that every reply reaches the cap.
FRAMES = ["Here is a long story about {}. Once upon a", "An essay on {}, in five parts. First,"]
ONE_TOKEN = "The"


@contextmanager
def serving(runner: Runner) -> Iterator[str]:
    options = flags(model=SMOLLM2, device="cpu", port=0, no_browser=True, json=True)
    words = [str(runner.binary), "serve", *options]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stdout and server.stdout.readline()):
                raise Failure("the server did not start")
            yield json.loads(line)["url"]
        finally:
            server.terminate()


def complete(url: str, tokens: int, prompt: str) -> int:
    """How many tokens came back."""
    address = urlsplit(url)
    [token] = parse_qs(address.query)["token"]
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    body = json.dumps({"prompt": prompt, "max_tokens": tokens, "temperature": 0})
    try:
        with closing(HTTPConnection(address.netloc, timeout=600)) as connection:
            connection.request("POST", "/v1/completions", body, headers)
            response = connection.getresponse()
            answer = response.read().decode()
    except (OSError, HTTPException) as error:
        raise Failure(f"the server did not answer: {error!r}") from error
    if response.status != 200:
        raise Failure(f"the server answered {response.status}: {answer}")
    return int(json.loads(answer)["usage"]["completion_tokens"])


def over_http(runner: Runner, prompts: list[str]) -> tuple[int, float]:
    # A new server each time, so that it has nothing cached from these prompts.
    with serving(runner) as url, ThreadPoolExecutor(len(prompts)) as clients:
        complete(url, 1, ONE_TOKEN)
        start = perf_counter()
        tokens = sum(clients.map(partial(complete, url, TOKENS), prompts))
        return tokens, perf_counter() - start


def on_command_line(runner: Runner, prompts: list[str]) -> tuple[int, float]:
    generate = partial(runner.looplens, "generate", SMOLLM2, raw=True)
    batch = generate(prompts=write_prompts(prompts), max_tokens=TOKENS)
    start_up = generate(prompt=ONE_TOKEN, max_tokens=1)["seconds"]
    return sum(len(reply["ids"]) for reply in batch["lines"]), batch["seconds"] - start_up


def measure(runner: Runner) -> str:
    prompts = [frame.format(topic) for frame in FRAMES for topic in topics()][:CLIENTS]
    # In turns, so that a drift in the machine's speed hits both.
    turns = [
        (over_http(runner, prompts), on_command_line(runner, prompts))
        for _ in range(runner.repeats)
    ]
    served, batched = (
        [tokens / seconds for tokens, seconds in way] for way in zip(*turns, strict=True)
    )
    counts = [f"{tokens:,}" for tokens, _ in turns[0]]
    share = f"{median(served) / median(batched):.0%}"
    rows = [
        ["`generate --prompts`, less its start-up", counts[1], spread(batched), ""],
        [f"{len(prompts)} clients of `/v1/completions`", counts[0], spread(served), share],
    ]
    return (
        f"{len(prompts)} prompts on unlooped SmolLM2, with up to {TOKENS} greedy tokens each."
        f" {runner.runs}\n\n{table(['', 'Tokens', 'Tokens/s', 'Share'], rows)}"
    )
