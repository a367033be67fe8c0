"""`presk serve --port` on a small model, through OpenAI's own client."""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soak_http
import torch
from http_servers import held_batches, served
from hub_models import add_byte_tokenizer, edit_tensors, oracle, oracle_logits, random_model
from safetensors.numpy import load_file

import presk
from presk.http import replies

TEMPLATE = "{% for m in messages %}<user>{{ m.role }}:{{ m.content }}<end>{% endfor %}<bot>"
CONTEXT = 700
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    random_model(folder, "gpt2", n_positions=CONTEXT, eos_token_id=256)
    add_byte_tokenizer(folder, chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with served(folder, "--max-queue", "4") as server:
        yield server


@pytest.fixture
def command_line(cli, folder):
    return lambda *flags: json.loads(cli("serve", folder, *flags, "--json").out)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {},
        {"seed": 7, "temperature": 0.8, "top_p": 0.9},
        {"top_k": 5, "seed": 2},
    ],
)
def test_a_completion_is_the_command_lines_streamed_or_not(server, command_line, fields):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]
    wanted = command_line("--prompt", "Thé", "--tokens", 200, *flags)
    asked = {"max_tokens": 200, "extra_body": fields, "logprobs": 2}
    whole = server.complete("Thé", **asked)
    (choice,) = whole.choices
    assert (choice.token_ids, choice.text) == (wanted["generated"], wanted["text"])
    assert choice.finish_reason == ("stop" if wanted["generated"][-1] == 256 else "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, len(choice.token_ids))

    stream = server.complete("Thé", **asked, stream=True, stream_options={"include_usage": True})
    *chunks, last = stream
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [piece.finish_reason for piece in pieces if piece.finish_reason] == [
        choice.finish_reason
    ]
    for name, values in choice.logprobs:
        assert [x for piece in pieces for x in getattr(piece.logprobs, name)] == values
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_a_chat_has_characters_that_span_tokens(server, command_line):
    asked = {"model": server.name, "messages": HELLO, "seed": 1, "logprobs": True}
    asked |= {"top_logprobs": 3, "max_completion_tokens": 300, "extra_body": {"ignore_eos": True}}
    (choice,) = server.client.chat.completions.create(**asked).choices
    flags = "--chat", "--prompt", "Hello", "--seed=1", "--tokens=300", "--no-stop"
    assert (text := choice.message.content) == command_line(*flags)["text"]
    assert any(127 < ord(character) != 0xFFFD for character in text)
    assert (
        b"".join(bytes(t.bytes) for t in choice.logprobs.content).decode(errors="replace") == text
    )
    with server.client.chat.completions.stream(**asked) as stream:
        try:
            streamed = stream.get_final_completion()
        except openai.LengthFinishReasonError as cut:
            streamed = cut.completion
    message = streamed.choices[0].message
    assert (message.role, message.content) == ("assistant", text)


def test_the_clients_helper_joins_several_streamed_choices(server):
    part = {"type": "text", "text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}}
    asked = {"model": server.name, "messages": [{"role": "user", "content": [part]}], "n": 3}
    asked |= {"logprobs": True, "max_tokens": 4}
    with server.client.chat.completions.stream(**asked) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    whole = server.client.chat.completions.create(**asked).choices
    for found, expected in zip(streamed, whole, strict=True):
        assert found.message.content == expected.message.content
        assert found.logprobs.content == expected.logprobs.content


def test_a_conversation_reuses_its_earlier_turns(server):
    def ask(messages):
        return server.client.chat.completions.create(
            model=server.name, messages=messages, max_tokens=3
        )

    opening = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    first = ask(opening)
    assert first.usage.prompt_tokens == len("system:Be brief.user:Hello") + 5
    second = ask([*opening, first.choices[0].message, *HELLO])
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1


def test_log_probabilities_are_those_of_transformers(server, folder):
    choice = server.complete([5, 6, 7], max_tokens=6, temperature=1.5, logprobs=4).choices[0]
    logits = oracle_logits(oracle(folder), [[5, 6, 7, *choice.token_ids]])[0, 2:-1]
    wanted = torch.log_softmax(torch.tensor(logits), -1).numpy()
    chosen = wanted[np.arange(len(wanted)), choice.token_ids]
    assert choice.logprobs.token_logprobs == pytest.approx(chosen, abs=1e-4)
    for top, row in zip(choice.logprobs.top_logprobs, wanted):
        assert list(top.values())[:4] == pytest.approx(np.sort(row)[::-1][:4], abs=1e-4)


def test_a_stop_text_ends_the_answer_before_itself(server):
    text = (
        server.complete("a", max_tokens=60, seed=3, extra_body={"ignore_eos": True}).choices[0].text
    )
    place = next(n for n in range(5, len(text)) if text[n : n + 2].isascii())
    asked = {"max_tokens": 60, "seed": 3, "stop": [text[place : place + 2], "never"]}
    asked["extra_body"] = {"ignore_eos": True}
    choice = server.complete("a", **asked).choices[0]
    assert (choice.text, choice.finish_reason) == (text[: text.index(asked["stop"][0])], "stop")
    assert (
        "".join(c.choices[0].text for c in server.complete("a", **asked, stream=True))
        == choice.text
    )


def test_bits_are_the_same_alone_among_15_others_and_after_a_prefix(server):
    random = np.random.default_rng(0)
    prompts = [random.integers(0, 256, n).tolist() for n in (333, 1, 2, 600, *range(5, 125, 10))]

    def ask(number, prompt=None):
        fields = {"max_tokens": 20 + number, "seed": number, "logprobs": 5}
        whole = server.complete(
            prompt or prompts[number], **fields, extra_body={"ignore_eos": True}
        )
        return whole.choices[0].model_dump(), whole.usage.prompt_tokens_details.cached_tokens

    def forget():
        server.complete([[258, n] for n in range(16)], max_tokens=2)

    alone = [ask(number) for number in range(16)]
    assert alone[0][1] <= 1
    forget()
    before = server.metrics()["steps_total"]
    with ThreadPoolExecutor(16) as pool:
        with held_batches():
            together = pool.map(ask, range(16))
            server.wait_for(requests_running=16)
        together = list(together)
    assert [answer for answer, _ in together] == [answer for answer, _ in alone]
    assert together[0][1] <= 1
    assert server.metrics()["steps_total"] - before < 70
    forget()
    ask(0, [*prompts[0][:301], 258, 258, 258])
    assert ask(0) == (alone[0][0], 301)
    assert ask(0) == (alone[0][0], 332)


def test_several_prompts_and_choices_are_numbered(server):
    whole = server.complete(["a", "b"], n=2, seed=4)
    single = [server.complete(text, seed=seed).choices[0].text for text in "ab" for seed in (4, 5)]
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(single))
    assert whole.usage.prompt_tokens == 2


def test_the_model_is_listed_and_no_other_is_served(server):
    (entry,) = server.client.models.list()
    assert (entry.id, entry.certificate, entry.context_length) == (server.name, None, CONTEXT)
    assert server.client.models.retrieve(server.name) == entry
    assert server.request("/health") == (200, b'{"status":"ok"}')
    with pytest.raises(openai.NotFoundError, match="there is no model `gpt-4`"):
        server.client.completions.create(model="gpt-4", prompt="a")
    with pytest.raises(openai.BadRequestError, match="only an encoder has embeddings"):
        server.client.embeddings.create(model=server.name, input="a")
    assert [server.request(*given)[0] for given in (["/v2"], ["/health", {}])] == [404, 405]
    with pytest.raises(openai.APIStatusError) as refused:
        server.client.get("/completions", cast_to=object)
    assert refused.value.response.headers["allow"] == "POST"


def test_neutral_fields_pass(server):
    habits = {"frequency_penalty": 0.0, "presence_penalty": 0, "logit_bias": {}, "n": 1, "top_p": 1}
    habits |= {
        "best_of": 1,
        "logprobs": False,
        "echo": False,
        "suffix": None,
        "user": "u",
        "stop": [],
        "stream": False,
    }
    wanted = server.complete("a").choices[0].text
    assert server.complete("a", **habits, extra_body={"top_k": -1}).choices[0].text == wanted


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"echo": True}, "echo"),
        ({"best_of": 3}, "best_of"),
        ({"mirostat": 2}, "mirostat"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": CONTEXT + 1}, "prompt"),
        ({"stop": [1]}, "stop"),
        ({"stream_options": {"more": 1}}, "stream_options.more"),
        ({"n": 21}, "n"),
        *(
            ({"prompt": p}, "prompt")
            for p in (None, "", [], [[]], [259], [-1], [1.5], "\ud800", {})
        ),
        ({"prompt": "a" * 100_000}, "prompt"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools"),
        ({"messages": HELLO, "response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
    ],
)
def test_a_field_that_is_not_honoured_is_refused_by_name(server, fields, param):
    route, base = ("chat/", {}) if "messages" in fields else ("", {"prompt": "a"})
    status, body = server.request(f"/v1/{route}completions", base | fields)
    error = json.loads(body)["error"]
    assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error")


def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_place(server):
    with held_batches():
        sockets = [server.open({"prompt": "a", "stream": bool(n % 2)}) for n in range(20)]
        server.wait_for(requests_running=16, requests_waiting=4)
        with pytest.raises(openai.RateLimitError) as refused:
            server.complete("a")
        assert refused.value.response.headers["retry-after"] == "1"
        for each in sockets:
            each.close()
        server.wait_for(requests_running=0, requests_waiting=0, requests_open=0)
    assert server.metrics()["responses_total /v1/completions 499"] >= 20


def test_a_body_that_never_comes_loses_its_place(server, monkeypatch):
    monkeypatch.setattr(replies, "PATIENCE", 0.1)
    with server.open({}, length=99) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_endless_headers_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * (65 << 10))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_refused_body_is_freed_at_once(server):
    body = b" " * (3 << 20)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            assert server.request("/v1/completions", iter([body, body]))[0] == 413
            assert server.request("/v1/completions", body)[0] == 400
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 4 * len(body)


def test_a_soak_loses_and_mixes_no_answer(server):
    counts = soak_http.soak(server.port, requests=150, clients=24, seconds=120)
    assert counts.keys() >= set(soak_http.BEHAVIOURS)
    server.wait_for(requests_running=0, requests_open=0)
    assert not [name for name in server.metrics() if name.endswith(" 500")]


def test_a_request_that_fails_harms_no_other(folder, server, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    places = load_file(copy / "model.safetensors")["transformer.wpe.weight"]
    places[50] = np.nan
    edit_tensors(copy, {"transformer.wpe.weight": places})
    asked = {"extra_body": {"ignore_eos": True}, "logprobs": 1}
    wanted = server.complete("a", **asked).choices
    with served(copy, "--max-batch", "2") as other, ThreadPoolExecutor(2) as pool:
        with held_batches():
            good, bad = (pool.submit(other.complete, text, **asked) for text in ("a", "a" * 45))
            other.wait_for(requests_running=2)
        assert good.result().choices == wanted
        with pytest.raises(openai.UnprocessableEntityError, match="the logits hold inf or nan"):
            bad.result()
        with pytest.raises(openai.APIError, match="the logits hold inf or nan"):
            list(other.complete("a" * 45, **asked, stream=True))
        assert other.complete("a", **asked).choices == wanted


def test_a_key_guards_all_but_health(folder, monkeypatch):
    monkeypatch.setenv("PRESK_API_KEY", "sesame")
    with served(folder, "--no-cache", "--context", "9") as server:
        assert len(server.complete("abc").choices[0].token_ids) == 7
        with pytest.raises(openai.AuthenticationError):
            server.client_with("sesam").models.list()
        assert [server.request(path)[0] for path in ("/health", "/metrics")] == [200, 401]


def test_a_key_as_a_flag_replaces_that_of_the_environment(folder, monkeypatch):
    monkeypatch.setenv("PRESK_API_KEY", "sesame")
    with served(folder, "--no-cache", "--context", "9", "--api-key", "barley") as server:
        assert server.client_with("barley").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client_with("sesame").models.list()


def test_an_encoder_gives_its_embeddings(tmp_path):
    add_byte_tokenizer(random_model(tmp_path, "bert"))
    with pytest.warns(UserWarning):
        model = presk.load(tmp_path, threads=1)
        wanted, by_ids = model.embed(["one", "and two"]).tolist(), model.embed([[3, 4]]).tolist()
    with pytest.warns(UserWarning), served(tmp_path) as server:

        def embed(given, **fields):
            return server.client.embeddings.create(model=server.name, input=given, **fields)

        for fields in ({}, {"encoding_format": "float", "dimensions": 39}):
            response = embed(["one", "and two"], **fields)
            assert [each.embedding for each in response.data] == wanted
            assert response.usage.total_tokens == 10
        assert [embed([3, 4]).data[0].embedding] == by_ids
        for given in ("a" * 151, [1] * 151):
            with pytest.raises(openai.BadRequestError) as refused:
                embed(given)
            assert refused.value.code == "context_length_exceeded"
        for given, fields in (([999], {}), ("a", {"dimensions": 8})):
            with pytest.raises(openai.BadRequestError):
                embed(given, **fields)
        with pytest.raises(openai.BadRequestError, match="is an encoder"):
            server.complete("a")


def test_sigterm_finishes_the_open_requests(folder, server):
    command = [sys.executable, "-m", "presk", "serve", folder, "--port=0", "--threads=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ) as process:
        port = int(process.stderr.readline().partition("127.0.0.1:")[2].partition("/")[0])
        body = json.dumps({"prompt": "a", "max_tokens": 600, "ignore_eos": True}).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            process.send_signal(signal.SIGTERM)
            connection.sendall(body)
            answer = json.loads(connection.makefile("rb").read().partition(b"\r\n\r\n")[2])
        assert answer["usage"]["completion_tokens"] == 600
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_what_stops_the_start_takes_one_line(cli, folder, server, monkeypatch):
    def refusal(*flags):
        outcome = cli("serve", folder, *flags)
        assert outcome.code == 2
        return outcome.err.removeprefix("presk serve: ").removesuffix("\n")

    taken = f"cannot listen on 127.0.0.1:{server.port}: Address already in use"
    assert refusal("--port", server.port) == taken
    assert refusal("--port=0", "--seed=1").startswith("--seed belongs to one prompt")
    assert refusal("--prompt=a", "--max-batch=2") == "--max-batch needs --port"
    assert refusal("--port=0", "--context=701").endswith("takes at most 700")
    monkeypatch.setattr("presk.cli.serve_http.find_spec", lambda _: None)
    assert refusal("--port=0") == "--port needs the extra `http`: pip install 'presk[http]'"
