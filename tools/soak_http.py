"""Loads a server on this machine with good and bad clients, and checks every answer.

    python tools/soak_http.py HuggingFaceTB/SmolLM2-135M-Instruct --rounds 5 --requests 200

It starts the server itself, and prints its memory after each round.
"""

from __future__ import annotations

import argparse
import json
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from race_http import started

BEHAVIOURS = ("plain", "streamed", "slow", "leaves", "malformed", "oversized")
_MALFORMED = (
    b"",
    b"{",
    b"[]",
    b'{"prompt": NaN}',
    b"\xff\xfe\x00",
    b"[" * 100_000,
    b'{"prompt": 1}',
)
_QUESTIONS = 12


def _question(number: int) -> dict[str, Any]:
    """Some share a prefix."""
    prompt = [1 + n % 7 for n in range(3 * number)] + [10 + number]
    return {"prompt": prompt, "seed": number, "max_tokens": 4 + number, "logprobs": 1}


def _asked(port: int, body: Any, **headers: str) -> HTTPConnection:
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    with suppress(ConnectionError):  # the server may refuse a body before it has all of it
        connection.request("POST", "/v1/completions", body, headers)
    return connection


def _answer(port: int, number: int, behaviour: str) -> list[Any] | None:
    """Its tokens with their log-probabilities; None if the queue was full."""
    connection = _asked(port, json.dumps(_question(number) | {"stream": behaviour != "plain"}))
    with connection.getresponse() as response:
        data = b""
        while part := response.read(400 if behaviour == "slow" else None):
            data += part
            time.sleep(0.005 * (behaviour == "slow"))
    connection.close()
    if response.status == 429:
        return None
    assert response.status == 200, data
    events = [data] if behaviour == "plain" else data.removeprefix(b"data: ").split(b"\n\ndata: ")
    assert behaviour == "plain" or events.pop() == b"[DONE]\n\n"
    choices = [json.loads(event)["choices"][0] for event in events]
    return [pair for c in choices for pair in zip(c["token_ids"], c["logprobs"]["token_logprobs"])]


def _misbehave(port: int, behaviour: str, draw: random.Random) -> None:
    if behaviour == "leaves":
        question = _question(draw.randrange(_QUESTIONS)) | {"stream": draw.random() < 0.5}
        connection = _asked(port, json.dumps(question))
        time.sleep(draw.random() / 20)
        connection.sock.shutdown(socket.SHUT_RDWR)
    else:
        is_large = behaviour == "oversized"
        body = b" " * (5 << 20) if is_large else draw.choice(_MALFORMED)
        connection = _asked(port, iter([body]) if draw.random() < 0.5 else body)
        status = connection.getresponse().status
        assert status in (413 if is_large else 400, 429), (behaviour, status)
    connection.close()


def soak(port: int, requests: int, clients: int, seconds: float, seed: int = 0) -> Counter[str]:
    wanted = [_answer(port, number, "plain") for number in range(_QUESTIONS)]
    deadline = time.monotonic() + seconds

    def client(number: int) -> str:
        draw = random.Random(f"{seed} {number}")
        if time.monotonic() > deadline:
            return "skipped"
        if (behaviour := draw.choice(BEHAVIOURS)) in BEHAVIOURS[3:]:
            _misbehave(port, behaviour, draw)
            return behaviour
        answer = _answer(port, question := draw.randrange(_QUESTIONS), behaviour)
        assert answer in (None, wanted[question]), f"question {question} got another answer"
        return "queue full" if answer is None else behaviour

    with ThreadPoolExecutor(clients) as pool:
        return Counter(pool.map(client, range(requests)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=200, help="in each round")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=300, help="the most for each round")
    given, flags = parser.parse_known_args()
    with started(given.model, flags) as (port, process):
        for seed in range(given.rounds):
            counts = soak(port, given.requests, given.clients, given.seconds, seed)
            status = Path(f"/proc/{process}/status").read_text()
            resident = int(status.partition("VmRSS:")[2].split()[0]) // 1000
            print(f"round {seed + 1}: {resident} MB; {dict(sorted(counts.items()))}", flush=True)


if __name__ == "__main__":
    main()
