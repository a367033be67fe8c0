"""`presk serve --port` on programs with an `inference serve` block."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from http_servers import held_batches, served
from safetensors.numpy import load_file, save_file

from presk.driver.build import Builder
from presk.http import replies
from presk.models import resolve
from presk.serve.clauses import Batching
from presk.serve.server import Server
from presk.serve.source import Settings

SOURCE = """
const V = 11
const MANY = 3
dim B
dim T <= {longest}

module Model {{
  param table : ℝ[V, c: 4]
  param place : ℝ[seq: {places}, c: 4]
  param head : ℝ[4, vocab: V]
  fn apply(ids : idx[V][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: V] =
    let x = embed(table, ids) + place[seq: 0..T]
    (x + {mixed}) · head
}}

fn draw(θ : params Model, k : key, ids : idx[V][batch: B, seq: T], temperature : f64 = 1.5)
    -> idx[V][batch: B] uses Rand =
  sample(k, Model.apply(θ, ids)[seq: -1] / real(temperature))

inference serve {{
  model = Model
  weights = "w.safetensors"
  batching = {batching}
}}
"""
ATTENTION = (
    "ein[batch, seq, c](softmax(axis seq2, ein[batch, seq, seq2](x * x),"
    " where = causal_mask(seq: T)) * x)"
)
SCAN = "tanh(cumsum(axis seq, x))"


def program(
    folder, mixed=ATTENTION, window=None, batching="dynamic(max_batch = MANY + 1)", longest=40
):
    random, shapes = np.random.default_rng(0), {"table": 11, "place": window or longest, "head": 4}
    weights = {k: random.normal(size=(n, 11 if k == "head" else 4)) for k, n in shapes.items()}
    save_file({k: w.astype(np.float32) for k, w in weights.items()}, folder / "w.safetensors")
    places = "T" if window else longest
    source = SOURCE.format(places=places, mixed=mixed, batching=batching, longest=longest)
    (folder / "lm.psk").write_text(source)
    return folder / "lm.psk"


@pytest.mark.parametrize("form", [{}, {"window": 12}, {"mixed": SCAN}], ids=str)
def test_requests_together_get_the_command_lines_tokens(cli, tmp_path, form):
    path = program(tmp_path, **form)
    asks = [("1 2 3", 0, 0, 6), ("1 2 4 5", 0, 0, 8), ("1 2", 1.5, 3, 5), ("7", 0.7, 4, 20)]

    def wanted(ids, temperature, seed, tokens):
        flags = f"--temperature={temperature}", f"--seed={seed}", f"--tokens={tokens}", "--json"
        return json.loads(cli("serve", path, "--ids", ids, *flags).out)["generated"]

    with served(path) as server, ThreadPoolExecutor(4) as pool:

        def ask(ids, temperature, seed, tokens):
            return server.complete(ids, temperature=temperature, seed=seed, max_tokens=tokens)

        assert server.service.scheduler.batching == Batching(4)
        with held_batches():
            answers = [pool.submit(ask, *each) for each in asks[:3]]
            server.wait_for(requests_running=3)
        answers.append(pool.submit(ask, *asks[3]))
        texts = [answer.result().choices[0].text for answer in answers]
        longer = ask(f"1 2 3 {texts[0]} 9", 0, 0, 2)
        other = ask(f"1 2 3 {texts[0][:3]} 9 9", 0, 0, 2)
        with pytest.raises(openai.BadRequestError, match="there is no tokenizer"):
            server.complete("one two")
    assert texts == [" ".join(map(str, wanted(*each))) for each in asks]
    assert longer.usage.prompt_tokens_details.cached_tokens == 8
    assert longer.choices[0].token_ids == wanted(f"1 2 3 {texts[0]} 9", 0, 0, 2)
    # A scan keeps only its newest state, so it cannot go back to a prefix.
    assert (other.usage.prompt_tokens_details.cached_tokens == 0) == ("mixed" in form)
    assert other.choices[0].token_ids == wanted(f"1 2 3 {texts[0][:3]} 9 9", 0, 0, 2)


@pytest.mark.parametrize(
    ("drawn", "flags", "runs"),
    [
        ("sample(k, ", ["--realize=bf16"], 12),
        ("let (_, second) = split_key(k)\n  sample(second, ", [], 36),
    ],
    ids=["shared", "the key is split"],
)
def test_requests_that_sample_share_runs_and_draw_as_they_do_alone(
    cli, tmp_path, drawn, flags, runs
):
    path = program(tmp_path, batching="dynamic(max_batch = 3, timeout = 60s)")
    path.write_text(path.read_text().replace("sample(k, ", drawn))
    with served(path, *flags) as server, ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda n: server.complete([n], seed=n, max_tokens=12), range(3)))
        assert server.service.scheduler.runs_and_rows == (runs, 36)
    for n, answer in enumerate(answers):
        said = cli("serve", path, *flags, f"--ids={n}", f"--seed={n}", "--tokens=12", "--json").out
        assert answer.choices[0].token_ids == json.loads(said)["generated"]


def realization(folder, **record):
    record = {"default": "f32", "order": {"kind": "standard"}, "fma": True, **record}
    (folder / "r.json").write_text(json.dumps(record))
    return "--realize", f"@{folder / 'r.json'}"


def greedy(server, ids, tokens=4):
    """The tokens with their probabilities, and how much of the prompt was reused."""
    whole = server.complete(ids, temperature=0, max_tokens=tokens, logprobs=2)
    return whole.choices[0], whole.usage.prompt_tokens_details.cached_tokens


@pytest.mark.slow
def test_a_windows_quantized_parameters_stay_so_for_every_request(cli, tmp_path):
    path = program(tmp_path, window=12)
    flags = realization(tmp_path, quant={"place": {"bits": 4, "over": 1}})
    weights = load_file(tmp_path / "w.safetensors")
    weights["place"][-1] *= 9
    save_file(weights, tmp_path / "w.safetensors")
    said = cli("serve", path, *flags, "--ids=1", "--tokens=30", "--temperature=0", "--json").out
    with served(path, *flags) as server:
        for tokens in (10, 30):
            assert (
                greedy(server, [1], tokens)[0].token_ids == json.loads(said)["generated"][:tokens]
            )


def test_a_second_prompt_leaves_a_windows_parameters_quantized(tmp_path):
    path = program(tmp_path, window=12)
    realization(tmp_path, quant={"place": {"bits": 4, "over": 1}})
    settings = Settings(realize=(tmp_path / "r.json").read_text())
    source = Server(resolve(str(path), None, ()), settings).source
    (first,), (second,) = (source.standalone().by_position.values() for _ in range(2))
    assert (first == second).all()
    assert (first != load_file(tmp_path / "w.safetensors")["place"]).any()


def test_an_overflow_of_a_narrow_cache_fails_one_request_of_a_batch(tmp_path):
    path, flags = program(tmp_path), realization(tmp_path, cache="f16")
    weights = load_file(tmp_path / "w.safetensors")
    weights["place"][30] = 1e6
    save_file(weights, tmp_path / "w.safetensors")
    prompts = [[1, 2], [n % 7 for n in range(19)], [3] * 35]
    with served(path, *flags, "--max-batch=3") as server, ThreadPoolExecutor(3) as pool:
        alone = [greedy(server, ids)[0] for ids in prompts[:2]]
        with held_batches():
            *good, bad = (pool.submit(greedy, server, ids) for ids in prompts)
            server.wait_for(requests_running=3)
        with pytest.raises(openai.UnprocessableEntityError, match="f16"):
            bad.result()
        assert [each.result()[0] for each in good] == alone
        # Each slot gets a copy of a prefix, the one that holds the overflow too.
        for _ in range(3):
            assert greedy(server, prompts[1]) == (alone[1], 18)


@pytest.mark.slow
def test_a_ring_is_continued_and_copied_after_it_wraps(tmp_path):
    mixed = ATTENTION.replace("seq: T", "seq: T, window: 5")
    path, opening = program(tmp_path, mixed, longest=900), [n * n % 11 for n in range(700)]
    with served(path, "--max-batch=2") as server, ThreadPoolExecutor(2) as pool:
        prompts = [[*opening, 1, 2], [*opening, 3]]
        (first, _), (second, reused) = (greedy(server, ids) for ids in prompts)
        assert reused == 0
        greedy(server, opening, 1)
        with held_batches():
            both = [pool.submit(greedy, server, ids) for ids in prompts]
            server.wait_for(requests_running=2)
        assert [each.result() for each in both] == [(first, 700), (second, 700)]


@pytest.mark.slow
def test_the_entry_has_the_budgets_certificate(cli, tmp_path):
    path, budget = program(tmp_path, SCAN), ("--budget-kl", 0.05)
    with served(path, *budget) as server:
        (entry,) = server.client.models.list()
        tokens = server.complete([1, 2], seed=3).choices[0].token_ids
    said = json.loads(cli("serve", path, *budget, "--ids=1 2", "--seed=3", "--json").out)
    assert (entry.certificate, tokens) == (said["certificate"], said["generated"])
    assert entry.certificate["budget"] == 0.05


def test_clients_that_read_nothing_do_not_keep_the_server_from_exiting(tmp_path, monkeypatch):
    monkeypatch.setattr(replies, "PATIENCE", 0.2)
    with served(program(tmp_path)) as server:
        server.wait_for(requests_open=0)
        (listener,) = server.server.servers[0].sockets
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        asked = {"prompt": "1", "n": 30, "max_tokens": 40, "logprobs": 11, "temperature": 0}
        with server.open(asked), server.open(asked | {"stream": True}):
            server.wait_for(**{"responses_total /v1/completions 200": 2})
            server.server.should_exit = True
            server.thread.join(30)
            assert not server.thread.is_alive()


def test_a_static_batch_ends_before_the_next_starts(tmp_path):
    with served(program(tmp_path, batching="static(batch = 2)")) as server, held_batches():
        first = server.open({"prompt": "1"})
        server.wait_for(requests_running=1)
        with server.open({"prompt": "2"}):
            server.wait_for(requests_running=1, requests_waiting=1)
            first.close()
            server.wait_for(requests_running=1, requests_waiting=0)


def test_an_idle_server_waits_for_its_batch_to_fill(tmp_path):
    path = program(tmp_path, batching="dynamic(max_batch = 9, timeout = 500s)")
    with served(path, "--max-batch=2") as server, ThreadPoolExecutor(1) as pool:
        first = pool.submit(server.complete, "1")
        server.wait_for(requests_running=0, requests_waiting=1)
        assert server.complete("1").choices == first.result().choices


@pytest.mark.parametrize(
    ("batching", "message"),
    [("dynamic(timeout = 5GB)", "5GB is not in ns, us, ms or s"), ("static(batch = 0)", "not 0")],
)
def test_a_clause_that_cannot_be_met_is_refused(cli, tmp_path, batching, message):
    outcome = cli("serve", program(tmp_path, batching=batching), "--port=0")
    assert (outcome.code, message in outcome.err) == (2, True)


def test_a_request_compiles_nothing_though_the_cache_keeps_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PRESK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PRESK_CACHE_LIMIT", "0")
    with served(program(tmp_path, mixed="x")) as server:
        monkeypatch.delattr(Builder, "_compilation")
        assert len(server.complete([1, 2], max_tokens=3).choices[0].token_ids) == 3
