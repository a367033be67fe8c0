"""Times concurrent requests against the same ones in turn, and a lone one against the command line.

    python tools/race_http.py [MODEL] [flags of presk serve]

Every prompt starts differently, so that only the chat template's opening can be reused.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import count
from statistics import median

SERVE = [sys.executable, "-m", "presk", "serve"]
QUESTION = "{}. Explain in a few paragraphs why the sky is blue and why sunsets are red."


@contextmanager
def started(model: str, flags: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The port and the process of a server."""
    with subprocess.Popen([*SERVE, model, "--port=0", *flags], stderr=subprocess.PIPE) as process:
        said = ""
        while not (found := re.search(r"127\.0\.0\.1:(\d+)", said)):
            if not (line := process.stderr.readline()):
                sys.exit(said)
            said += line.decode()
        try:
            yield int(found[1]), process.pid
        finally:
            process.terminate()


def ask(port: int, number: int, tokens: int, stream: bool = False) -> float:
    messages = [{"role": "user", "content": QUESTION.format(number)}]
    body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "stream": stream}
    connection, began = HTTPConnection("127.0.0.1", port), time.perf_counter()
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    response = connection.getresponse()
    data = response.read()
    assert response.status == 200, data
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    given, flags = parser.parse_known_args()
    numbers, tokens, rounds = count(100), given.tokens, []
    with started(given.model, flags) as (port, _), ThreadPoolExecutor(given.requests) as pool:
        ask(port, next(numbers), tokens)
        for _ in range(given.rounds):
            in_turn = [ask(port, next(numbers), tokens) for _ in range(given.requests)]
            batch, began = [next(numbers) for _ in in_turn], time.perf_counter()
            list(pool.map(lambda number: ask(port, number, tokens), batch))
            together = time.perf_counter() - began
            streamed = ask(port, next(numbers), tokens, stream=True)
            own = ["--chat", "--prompt", QUESTION.format(100), f"--tokens={tokens}", "--no-stop"]
            printed = subprocess.check_output([*SERVE, given.model, *own, *flags, "--json"])
            direct = json.loads(printed)["compute_s"]
            rounds.append((sum(in_turn), together, median(in_turn), streamed, direct))
    in_turn, together, lone, streamed, direct = map(median, zip(*rounds))
    print(f"{given.requests} requests of {tokens} tokens: {in_turn:.2f} s in turn, ", end="")
    print(f"{together:.2f} s together: {in_turn / together:.2f}× sooner")
    print(
        f"one request: {direct:.3f} s on the command line; over HTTP {lone / direct:.2f}× ", end=""
    )
    print(f"that time, and streamed {streamed / direct:.2f}×")


if __name__ == "__main__":
    main()
