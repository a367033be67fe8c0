"""`presk serve --port` on programs with an `inference serve` block."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from http_servers import held_batches, served
from safetensors.numpy import save_file

from presk.serve.clauses import Batching

SOURCE = """
const V = 11
const MANY = 3
dim B
dim T <= 40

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


def program(folder, mixed=ATTENTION, window=None, batching="dynamic(max_batch = MANY + 1)"):
    random, shapes = np.random.default_rng(0), {"table": 11, "place": window or 40, "head": 4}
    weights = {k: random.normal(size=(n, 11 if k == "head" else 4)) for k, n in shapes.items()}
    save_file({k: w.astype(np.float32) for k, w in weights.items()}, folder / "w.safetensors")
    source = SOURCE.format(places="T" if window else 40, mixed=mixed, batching=batching)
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
