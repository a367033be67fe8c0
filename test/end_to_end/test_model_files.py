"""What can be wrong with a model's files, and a user's changed copy of its source."""

import codecs
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hub_models import (
    add_byte_tokenizer,
    edit_json,
    edit_tensors,
    gap,
    oracle,
    oracle_logits,
    random_model,
    some_ids,
)
from safetensors.numpy import load_file

import presk
from presk.io.vocabularies import of_word_pieces
from presk.models import resolve
from presk.models.model import Model
from presk.serve.logits import LogitsSource
from presk.serve.source import Settings
from presk.support.diagnostics import UsageError

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def refusal(cli):
    def serve(*arguments):
        outcome = cli("serve", *arguments, "--ids", "1 2", "--tokens", 1)
        assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1), outcome.err
        return outcome.err

    return serve


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"model_type": "mamba"},
            '`model_type` = "mamba" is not implemented; presk has bert, gpt2, llama',
        ),
        ({"model_type": None}, "`model_type` is missing"),
        ({"sliding_window": 4}, "`sliding_window` = 4 is unknown"),
        ({"hidden_act": "mish"}, '`hidden_act` = "mish" is not implemented'),
        ({"rope_parameters": {"rope_type": "yarn"}}, '`rope_parameters.rope_type` = "yarn"'),
        ({"quantization_config": {"bits": 4}}, "`quantization_config`"),
        ({"num_key_value_heads": 4}, "`num_key_value_heads` = 4 does not divide"),
        ({"hidden_size": "42"}, '`hidden_size` = "42" must be an integer'),
        ({"num_hidden_layers": 2}, "`model.layers.2.input_layernorm.weight` is no part"),
        ({"num_hidden_layers": 2**31 - 1}, "`layers.3.input_layernorm.weight` is missing"),
        (
            {"intermediate_size": 134},
            "has the shape [133, 42], but config.json calls for [134, 42]",
        ),
    ],
)
def test_a_config_is_refused_by_the_field_or_tensor_at_fault(folder, refusal, fields, words):
    edit_json(folder / "config.json", **fields)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({UP: None}, "`layers.1.mlp.up_proj.weight` is missing"),
        ({UP: np.zeros((42, 133), np.float32)}, f"`{UP}` has the shape [42, 133]"),
        ({UP: np.zeros((133, 42), np.int8)}, f"`{UP}` is stored as I8"),
        ({"model.extra": np.zeros(1, np.float32)}, "`model.extra` is no part of the model"),
    ],
)
def test_a_tensor_is_refused_by_name(folder, refusal, changes, words):
    edit_tensors(folder, changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("model.safetensors", lambda data: data[:-9], "within the tensor `model.norm.weight`"),
        ("model.safetensors", lambda data: data[:100], "is damaged or cut short"),
        ("model.safetensors", lambda data: b"", "is damaged or cut short"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "is damaged or cut short"),
        ("config.json", lambda data: data[:-9], "is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
    ],
)
def test_a_damaged_file_is_named(folder, refusal, file, damage, words):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    message = refusal(folder)
    assert file in message
    assert words in message


def test_a_missing_file_is_named(folder, refusal):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "never loads a pickle" in refusal(folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {UP: "model-2.safetensors"}}))
    assert "has no model-2.safetensors" in refusal(folder)
    index.write_text(json.dumps({"weight_map": {UP: "../model.safetensors"}}))
    assert "must map each tensor to the name of a file" in refusal(folder)
    assert "has no config.json" in refusal(folder.parent)
    assert "no such file or folder" in refusal(folder / "absent")


def serve_from_hub(port, home, **others):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "no_proxy": "*"}
    return subprocess.run(
        [sys.executable, "-m", "presk", "serve", "owner/model", "--ids", "1 2"],
        env=inherited | settings | others,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_no_network_gives_one_message(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = serve_from_hub(closed.getsockname()[1], tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot download config.json of owner/model: no connection to" in done.stderr


def test_a_busy_hub_is_asked_again_and_a_lost_revision_is_named(folder, tmp_path):
    busy = [503]

    class Hub(SimpleHTTPRequestHandler):
        def send_head(self):
            is_config = self.path.endswith("/config.json")
            self.send_response(busy.pop() if busy else 200 if is_config else 404)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", "2" * 40)
            self.send_header("Content-Length", (folder / "config.json").stat().st_size)
            if not is_config:
                self.send_header("X-Error-Code", "RevisionNotFound")
            self.end_headers()
            return (folder / "config.json").open("rb")

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        done = serve_from_hub(hub.server_port, tmp_path / "home")
        hub.shutdown()
    assert done.returncode == 2 and "no longer has the revision" in done.stderr, done.stderr


def test_the_single_file_comes_before_a_stale_index(folder, original):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert presk.load(folder)([[1, 2]]).tobytes() == presk.load(original)([[1, 2]]).tobytes()


@pytest.mark.slow
def test_shards_are_downloaded_once(cli, tmp_path):
    folder, requests = random_model(tmp_path / "model", "llama", shard_size="200KB"), []

    class Hub(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(folder / path.rpartition("/")[2])

        def end_headers(self):
            requests.append(self.path)
            name = self.path.rpartition("/")[2]
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha1(name.encode()).hexdigest())
            if not (folder / name).exists():
                self.send_header("X-Error-Code", "EntryNotFound")
            super().end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        first = serve_from_hub(hub.server_port, tmp_path / "home")
        requests.clear()
        second = serve_from_hub(hub.server_port, tmp_path / "home")
        hub.shutdown()
    assert "downloading model-00002-of-" in first.stderr
    assert first.stdout == second.stdout == cli("serve", folder, "--ids", "1 2").out != ""
    assert requests == []
    offline = serve_from_hub(hub.server_port, tmp_path / "home", HF_HUB_OFFLINE="1")
    assert (offline.returncode, offline.stdout) == (0, first.stdout)
    offline = serve_from_hub(hub.server_port, tmp_path / "empty", HF_HUB_OFFLINE="1")
    assert "HF_HUB_OFFLINE is set, and the file is not in the download cache" in offline.stderr


def test_an_older_config_with_a_bom_and_stored_buffers_mean_the_same(folder, original):
    config = json.loads((folder / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (folder / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(5, np.float32)})
    assert presk.load(folder)([[1, 2]]).tobytes() == presk.load(original)([[1, 2]]).tobytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_from_windows_mean_the_same(folder, encoding):
    def save(name, text):
        (folder / name).write_text(text, encoding, newline="\r\n")
        return folder / name

    add_byte_tokenizer(folder)
    ids = Model(str(folder)).tokenizer.encode("café")
    for name in ("config.json", "tokenizer.json"):
        save(name, (folder / name).read_text("utf-8"))
    save("chat_template.jinja", "à\n{{ messages[0].content }}\n")
    model = Model(str(folder))
    assert model.tokenizer.encode("café") == ids
    assert model.chat_prompt([{"role": "user", "content": "b"}]) == "à\nb"
    (folder / "tokenizer.json").unlink()
    save("vocab.json", '{"a": 0, "b": 1, "ab": 2}'), save("merges.txt", "a b \n \n")
    assert Model(str(folder)).tokenizer.encode("aab") == [0, 2]
    words = save("vocab.txt", "the\n[UNK]\n[CLS]\n[SEP]\n")
    assert of_word_pieces(words, {}, "[UNK]")["model"]["vocab"]["the"] == 0


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("chat_template.jinja", "a\nà".encode("cp1252"), "jinja:2: byte 0xe0 is not valid UTF-8"),
        ("chat_template.jinja", codecs.BOM_UTF8, "the chat template of .* is empty"),
        ("merges.txt", b"", "merges.txt is empty"),
        ("merges.txt", b"a b\nab\n", "merges.txt must hold two tokens on a line, not `ab`"),
        ("vocab.json", b'{"a": "0"}', "vocab.json is not a tokenizer"),
    ],
)
def test_a_spoiled_text_file_is_named(folder, name, data, words):
    (folder / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (folder / "merges.txt").write_text("a b")
    (folder / name).write_bytes(data)
    model = Model(str(folder))
    with pytest.raises(UsageError, match=words):
        model.require_tokenizer() and model.chat_prompt([])


def test_a_prompt_far_past_the_context_is_not_read_to_its_end(cli, folder):
    add_byte_tokenizer(folder)
    refused = cli("serve", folder, "--prompt", "a b " * 10**6 + "\udcff")
    assert "the prompt has over 166 tokens, but the context holds 83" in refused.err


def test_recomputing_keeps_only_the_last_logits(original):
    source = LogitsSource(resolve(str(original)), Settings(cache=False))
    logits = source.scores([1, 2, 3])
    ((result,),) = (built.artifact.with_role("result") for built in source.builds.values())
    assert result.lengths({"B": 1, "T": 3}) == (1, 1, 259)
    assert np.array_equal(logits, presk.load(original)([[1, 2, 3]])[0, -1])


def test_a_solve_that_cannot_fit_is_refused_before_it_samples(cli, original, monkeypatch):
    monkeypatch.setattr("presk.support.memory.machine_memory", lambda: 500_000)
    monkeypatch.delattr("presk.tune.language._written")
    refused = cli("solve", original, "--budget-kl", 0.1)
    assert "solving needs 5" in refused.err and "this machine has 500,000" in refused.err


def test_an_empty_older_section_does_not_hide_the_rotary_parameters(cli, folder):
    edit_json(folder / "config.json", rope_scaling={}, rope_parameters={"rope_theta": 777.0})
    assert "const BASE : f64 = 777.0" in cli("dump", folder, "--stage", "source").out


def test_changed_weights_are_packed_again_even_with_the_old_time(folder):
    before, path = presk.load(folder)([[1, 2]]), folder / "model.safetensors"
    stat = path.stat()
    data = bytearray(path.read_bytes())
    data[-42 * 4 :] = (2 * np.frombuffer(data[-42 * 4 :], np.float32)).tobytes()  # the last gain
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert np.array_equal(presk.load(folder)([[1, 2]]), 2 * before)


TIED = """
dim B
dim T
module M {
  param embedding : ℝ[vocab: 2, model: 2]
  fn apply(ids : idx[2][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 2] =
    ein[batch, seq, vocab](embed(embedding, ids) * embedding)
}
fn forward(θ : params M, ids : idx[2][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 2] =
  M.apply(θ, ids)
"""


@pytest.mark.pitfall
def test_a_tied_weight_is_found_under_either_name(tmp_path, refusal):
    folder = random_model(tmp_path / "model", "gpt2", vocab_size=2, n_embd=2, n_head=1)
    source, table = tmp_path / "tied.psk", np.array([[1, 2], [3, 4]], np.float32)
    source.write_text(TIED, "utf-8")

    def store(embedding, head):
        edit_tensors(folder, {"transformer.wte.weight": embedding, "lm_head.weight": head})

    for embedding, head in ((table, None), (None, table), (table, table.astype(np.float16))):
        store(embedding, head)
        assert presk.load(source, weights=folder)([[0]]).tolist() == [[[5, 11]]]
    store(None, None)
    assert "`wte.weight` is missing" in refusal(source, "--weights", folder)
    store(table, table + 1)
    assert "`wte.weight` and `lm_head.weight` differ" in refusal(source, "--weights", folder)


def test_a_changed_copy_of_the_source_runs_on_the_models_weights(cli, folder, tmp_path, refusal):
    source, copy, ids = cli("dump", folder, "--stage", "source").out, tmp_path / "copy.psk", [4, 5]
    flags = ("--ids", "4 5", "--tokens", 8, "--seed", 3)
    copy.write_text(source, "utf-8")
    assert cli("serve", copy, "--weights", folder, *flags).out == cli("serve", folder, *flags).out

    copy.write_text(source.replace("nn.silu(", "relu("), "utf-8")
    changed = presk.load(copy, weights=folder)([ids])
    edit_json(folder / "config.json", hidden_act="relu")
    assert gap(changed, oracle_logits(oracle(folder), [ids])) < 1e-4

    copy.write_text(source.replace("down : nn.Projection", "down : nn.Linear"), "utf-8")
    assert "has no parameter `blocks.mlp.down.b`" in refusal(copy, "--weights", folder)
    copy.write_text(source.replace("HIDDEN = 133", "HIDDEN = 128"), "utf-8")
    words = "`blocks.mlp.gate.w` is [3, 42, 128] in the program, but [3, 42, 133] in"
    assert words in refusal(copy, "--weights", folder)


def test_a_copy_that_looks_ahead_is_recomputed_with_a_note(cli, folder, tmp_path):
    copy, source = tmp_path / "copy.psk", cli("dump", folder, "--stage", "source").out
    copy.write_text(source.replace("norm.apply(x,", "norm.apply(x - sum(axis seq, x),"), "utf-8")
    prompt = some_ids(4).tolist()
    expected = int(presk.load(copy, weights=folder)([prompt])[0, -1].argmax())
    flags = ("--ids", " ".join(map(str, prompt)), "--tokens", 1, "--temperature", 0, "--json")
    for _ in ("cold", "warm"):
        outcome = cli("serve", copy, "--weights", folder, *flags)
        document = json.loads(outcome.out)
        assert (document["cached"], document["generated"]) == (False, [expected])
        assert "recomputing the context" in outcome.err
        assert f"{copy}:" in outcome.err
    assert document["compilations"] == 0


def test_serving_stops_at_logits_that_are_not_finite(cli, folder, original, tmp_path):
    tensor = load_file(folder / "model.safetensors")[UP]
    tensor[3, 4] = np.nan
    edit_tensors(folder, {UP: tensor})
    outcome = cli("serve", folder, "--ids", "1")
    assert (outcome.code, outcome.out) == (1, "")
    assert "and so does the parameter `θ.blocks.mlp.up.w`" in outcome.err

    copy, source = tmp_path / "copy.psk", cli("dump", original, "--stage", "source").out
    copy.write_text(source.replace("nn.silu(", "log("), "utf-8")
    outcome = cli("serve", copy, "--weights", original, "--ids", "1")
    assert outcome.code == 1
    assert "log(gate.apply(x))" in outcome.err


def test_a_file_keyed_by_leaf_path_replaces_the_models_weights(tmp_path, original):
    tensors = load_file(original / "model.safetensors")
    names = {"embedding": "model.embed_tokens", "head": "lm_head", "norm.g": "model.norm"}
    leaves = {path: tensors[f"{name}.weight"] for path, name in names.items()}
    for path, name in (
        ("norm1.g", "input_layernorm"),
        ("norm2.g", "post_attention_layernorm"),
        *((f"attention.{p}.w", f"self_attn.{p[0]}_proj") for p in ("query", "key", "value", "out")),
        *((f"mlp.{p}.w", f"mlp.{p}_proj") for p in ("gate", "up", "down")),
    ):
        layers = [tensors[f"model.layers.{n}.{name}.weight"].T for n in range(3)]
        leaves[f"blocks.{path}"] = np.stack(layers)
    np.savez(tmp_path / "doubled.npz", **leaves | {"head": 2 * leaves["head"]})
    doubled = presk.load(original, weights=tmp_path / "doubled.npz")([[1, 2]])
    assert np.array_equal(doubled, 2 * presk.load(original)([[1, 2]]))


def test_a_copy_with_a_serve_block_chooses_its_own_tokens(cli, original, tmp_path):
    block = """
fn least(θ : params Llama, ids : idx[VOCAB][batch: B, seq: T]) -> idx[VOCAB][batch: B] =
  argmax(-forward(θ, ids)[seq: -1])
inference serve { model = Llama }
"""
    copy = tmp_path / "copy.psk"
    copy.write_text(cli("dump", original, "--stage", "source").out + block, "utf-8")
    model, context = presk.load(copy, weights=original), [1, 2]
    for _ in range(3):
        context.append(int(presk.load(original)([context])[0, -1].argmin()))
    assert model.generate([1, 2], tokens=3) == context[2:]
    with pytest.raises(presk.PreskError, match="gives tokens, not logits"):
        model([[1]])
