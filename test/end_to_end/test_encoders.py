"""BERT against transformers: hidden states, embeddings of texts, and what is refused."""

import json
import shutil
import string

import numpy as np
import pytest
import torch
import transformers
from hub_models import MINILM, VOCAB, edit_json, edit_tensors, python, random_model, some_ids
from safetensors.numpy import load_file, save_file

import presk

LENGTHS = (150, 129, 17, 1)
"""On both sides of a chain of 128 terms and of a row's 16 lanes."""
TEXTS = ["A compiler turns programs into machine code.", "Café, 東京!", ""]
OLD, NEW = "sentence_transformers.models.", "sentence_transformers.base.modules.any."
POOLING, SETTINGS = "1_Pooling/config.json", "sentence_bert_config.json"


def modules(*kinds, package=OLD):
    return [
        {"path": f"{n}_{kind}" if n else "", "type": package + kind} for n, kind in enumerate(kinds)
    ]


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """With the prefix `bert.`, the heads of pretraining, and a cased tokenizer of letters."""
    folder = random_model(tmp_path_factory.mktemp("bert"), "bert")
    pieces = [prefix + letter for letter in string.ascii_letters for prefix in ("", "##")]
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *pieces]))
    write(folder, {"tokenizer_config.json": {"do_lower_case": False}})
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def embedder(folder):
    files = {POOLING: {"pooling_mode_mean_tokens": True}}
    write(folder, files | {"modules.json": modules("Transformer", "Pooling", "Normalize")})
    return folder


@pytest.fixture
def embed(cli, tmp_path):
    """The saved result of `presk run --text`, and the notes."""

    def run(*arguments, texts=TEXTS):
        flags = [word for text in texts for word in ("--text", text)]
        outcome = cli("run", *arguments, *flags, "--out", tmp_path / "out.npy")
        assert outcome.code == 0, outcome.err
        return np.load(tmp_path / "out.npy"), outcome.err.splitlines()[:-1]

    return run


def padded_batch(vocab=VOCAB, kinds=3):
    ids = some_ids(len(LENGTHS), max(LENGTHS), vocab=vocab)
    return ids, (np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]).astype(int), ids % kinds


def oracle_states(model, *arrays):
    network = transformers.AutoModel.from_pretrained(model, dtype=torch.float32).eval()
    with torch.inference_mode():
        return network(*map(torch.as_tensor, arrays)).last_hidden_state.numpy()


def oracle_vectors(model, texts, mode, normalized, limit=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    batch = tokenizer(texts, padding=True, truncation=limit is not None, max_length=limit)
    states = oracle_states(model, batch.input_ids, batch.attention_mask)
    kept = np.array(batch.attention_mask, bool)[..., None]
    vectors = states[:, 0] if mode == "cls" else states.mean(1, where=kept)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if normalized else vectors


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, strict=True)


def test_hidden_states_are_those_of_transformers_under_any_mask(original):
    model, (ids, mask, types) = presk.load(original), padded_batch()
    for kept in (mask, mask[:, ::-1].copy(), ids % 2):
        assert_close(model(ids, kept, types), oracle_states(original, ids, kept, types))
    assert_close(model(torch.as_tensor(ids)), oracle_states(original, ids))


def test_a_variant_is_that_of_transformers(tmp_path):
    sizes = {"hidden_size": 21, "num_attention_heads": 1, "type_vocab_size": 1}
    fields = sizes | {"hidden_act": "gelu_new", "layer_norm_eps": 0.01, "shard_size": "20KB"}
    folder, batch = random_model(tmp_path, "bert", torch.bfloat16, **fields), padded_batch(kinds=1)
    assert_close(presk.load(folder)(*batch), oracle_states(folder, *batch))


@pytest.mark.slow
def test_the_shape_of_bert_large_is_that_of_transformers(tmp_path):
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
    config = transformers.BertConfig(num_hidden_layers=24, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(1, 384))
    assert_close(presk.load(tmp_path)(ids), oracle_states(tmp_path, ids))


def test_minilm_agrees_with_transformers(embed):
    model, batch = presk.load(MINILM), padded_batch(30522, 2)
    assert_close(model(*batch), oracle_states(MINILM, *batch))
    texts = [*TEXTS, "word " * 300]
    vectors, notes = embed(MINILM, texts=texts)
    assert_close(vectors, oracle_vectors(MINILM, texts, "mean", True, 256))
    assert notes == ["presk run: text 4 has 302 tokens, and was cut to the model's limit of 256"]
    assert [model.embed(text).tobytes() for text in TEXTS] == [v.tobytes() for v in vectors[:3]]


def test_neighbours_padding_and_threads_change_no_bit(embedder):
    ids, mask, types = padded_batch()
    model = presk.load(embedder, threads=1)
    states, vectors = model(ids, mask, types), model.embed(ids, mask, types)
    for threads in (1, 2, 3):
        model = presk.load(embedder, threads=threads)
        for row, length in enumerate(LENGTHS):
            for width in (length, min(length + 5, max(LENGTHS))):
                alone = [array[row : row + 1, :width] for array in (ids * mask, mask, types)]
                assert model(*alone)[0, :length].tobytes() == states[row, :length].tobytes()
                assert model.embed(*alone).tobytes() == vectors[row].tobytes()


def test_a_nan_behind_the_mask_does_not_leak(embedder):
    name = "bert.embeddings.word_embeddings.weight"
    expected = presk.load(embedder).embed([[5, 6]])
    table = load_file(embedder / "model.safetensors")[name]
    table[0] = np.nan
    edit_tensors(embedder, {name: table})
    assert presk.load(embedder).embed([[5, 6, 0]], [[1, 1, 0]]).tobytes() == expected.tobytes()


def test_many_texts_keep_their_order_and_bits(embedder):
    model, texts = presk.load(embedder), ["x" * (n * 7 % 99) for n in range(60)]
    assert model.embed(texts).tobytes() == b"".join(model.embed(t).tobytes() for t in texts)
    assert model.embed([]).shape == (0, 39)
    for given in (np.array(texts[:3]), iter(texts[:3])):
        assert model.embed(given).tobytes() == model.embed(texts[:3]).tobytes()


def test_old_names_and_a_missing_prefix_change_nothing(original, folder):
    path, renamed = folder / "model.safetensors", {"embeddings.position_ids": np.arange(150)}
    for name, tensor in load_file(path).items():
        name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        renamed[name.removeprefix("bert.")] = tensor
    save_file(renamed, path)
    assert presk.load(folder)([[1, 2]]).tobytes() == presk.load(original)([[1, 2]]).tobytes()


@pytest.mark.parametrize(
    ("pooling", "mode", "normalized", "package"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, "mean", True, OLD),
        ({"pooling_mode_cls_token": True, "word_embedding_dimension": 39}, "cls", False, OLD),
        ({"pooling_mode": "cls", "include_prompt": True}, "cls", True, NEW),
    ],
)
def test_texts_are_pooled_as_the_files_say(folder, embed, pooling, mode, normalized, package):
    kinds = ["Transformer", "Pooling", "Normalize"][: 2 + normalized]
    write(folder, {"modules.json": modules(*kinds, package=package), POOLING: pooling})
    vectors, notes = embed(folder)
    assert_close(vectors, oracle_vectors(folder, TEXTS, mode, normalized))
    assert notes == []
    assert presk.load(folder).embed(TEXTS).tobytes() == vectors.tobytes()


def test_with_no_files_tokens_are_averaged_unless_an_entry_is_named(original, embed, cli):
    vectors, (note,) = embed(original)
    assert_close(vectors, oracle_vectors(original, TEXTS, "mean", False))
    assert "has no modules.json, so its tokens are averaged" in note
    states, notes = embed(original, "--entry", "forward", texts=["ab"])
    assert (states.shape, notes) == ((1, 4, 39), [])
    assert cli("run", original, "--text", "a").out.startswith("ℝ[batch: 1, model: 39] = ")


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_text_is_lowered_and_cut_as_the_files_say(embedder, side):
    write(embedder, {SETTINGS: {"max_seq_length": 9, "do_lower_case": True}})
    edit_json(embedder / "tokenizer_config.json", truncation_side=side)
    with pytest.warns(UserWarning, match="text 2 has 12 tokens, .* limit of 9; so were 1 more"):
        vectors = presk.load(embedder).embed(["SEVENOK", "ABCDEFGHIJ", "abcdefgh"])
    expected = oracle_vectors(embedder, ["sevenok", "abcdefghij", "abcdefgh"], "mean", True, 9)
    assert_close(vectors, expected)


@pytest.mark.slow
def test_a_copy_of_the_source_embeds_with_the_weights(embedder, embed, cli, tmp_path):
    source = cli("dump", embedder, "--stage", "source").out
    (tmp_path / "mine.psk").write_text(source.replace("Vectors = x / max", "Vectors = -x / max"))
    assert (embed(tmp_path / "mine.psk", "--weights", embedder)[0] == -embed(embedder)[0]).all()


def test_a_new_length_compiles_nothing_and_a_warm_start_imports_no_compiler(embedder, embed):
    embed(embedder)
    script = """
import sys, presk
from presk.cli import main
for length in (1, 7, 65):
    assert main.run(main.presk, "presk", ["run", sys.argv[1], "--text", "a" * length]) == 0
    presk.load(sys.argv[1]).embed(["a" * length] * length)
print("imported:", *{"xdsl", "islpy", "flint", "torch", "huggingface_hub"} & sys.modules.keys())
"""
    presk.load(embedder)
    assert python(script, embedder).splitlines()[-1] == "imported:"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"modules.json": modules("Transformer", "Pooling", "Dense")}, f"`{OLD}Dense`, is not"),
        (
            {"modules.json": modules("Transformer", "Pooling", package="mine.")},
            "`mine.Transformer`",
        ),
        ({"modules.json": modules("Transformer")}, "has no Pooling module"),
        ({"modules.json": {}}, "modules.json must hold a JSON list"),
        ({"modules.json": [{"type": "x", "path": "../x"}]}, "a folder as `path`"),
        ({POOLING: {"pooling_mode_max_tokens": True}}, "`pooling_mode_max_tokens` = true is not"),
        ({POOLING: {"pooling_mode": "lasttoken"}}, '"lasttoken" is not implemented'),
        (
            {POOLING: {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}},
            "`pooling_mode_cls_token` = true is not implemented together with",
        ),
        ({POOLING: {}}, "`pooling_mode` is missing"),
        ({SETTINGS: {"max_seq_length": "9"}}, '`max_seq_length` = "9" must be an integer'),
        ({SETTINGS: {"query_length": 9}}, "`query_length` = 9 is unknown"),
        ({"config_sentence_transformers.json": {"default_prompt_name": "q"}}, "`default_prompt_"),
        (
            {
                "modules.json": modules("Transformer", "Pooling", "Normalize", package=NEW),
                "2_Normalize/config.json": {"module_input_name": "token_embeddings"},
            },
            '`module_input_name` = "token_embeddings" is not implemented',
        ),
    ],
)
def test_a_module_or_mode_is_refused_by_name(embedder, cli, files, words):
    write(embedder, files)
    outcome = cli("run", embedder, "--text", "a")
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"position_embedding_type": "relative_key"}, '"relative_key" is not implemented'),
        ({"is_decoder": True}, "`is_decoder` = true is not implemented"),
        ({"num_attention_heads": 2}, "`num_attention_heads` = 2 does not divide"),
        ({"num_hidden_layers": 1}, "`bert.encoder.layer.1.attention.output.LayerNorm.bias` is no"),
        ({"type_vocab_size": 2}, "has the shape .3, 39., but config.json calls for .2, 39."),
    ],
)
def test_a_config_is_refused_by_name(folder, fields, words):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(presk.PreskError, match=words):
        presk.load(folder)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m: m([[1, 2], [3, 4]], [[1, 1], [0, 0]]), "fully masked"),
        (lambda m: m([[1, 2]], [[1, 1, 1]]), "`mask` has the shape .1, 3."),
        (lambda m: m([[1, 2]], [[1, 2]]), "`mask` holds int64"),
        (lambda m: m([[1, 2]], types=[[0, 3]]), "`types` holds the index 3"),
        (lambda m: m([[VOCAB]]), f"`ids` holds the index {VOCAB}"),
        (lambda m: m([1, 2]), "`ids` has the shape .2."),
        (lambda m: m([[]]), "at least one token"),
        (lambda m: m([[1] * 151]), "T <= 150"),
        (lambda m: m.embed("a", [[1]]), "not with texts"),
        (lambda m: m.embed("a", entry="forward"), "does not give one vector"),
        (lambda m: m.embed("a", entry="unit"), "`unit` is no encoder"),
        (lambda m: m.embed("a" * (2**20 + 1)), "over the limit of 1048576 characters"),
        (lambda m: m.generate("a"), "is an encoder, and generates no text"),
    ],
)
def test_a_bad_call_is_explained(embedder, call, words):
    with pytest.raises(presk.PreskError, match=words):
        call(presk.load(embedder))


def test_each_kind_of_model_names_the_command_that_it_is_for(folder, cli, tmp_path):
    served = cli("serve", folder, "--prompt", "a")
    assert served.code == 2
    assert (
        f"is an encoder, and generates no text; for embeddings use presk run {folder}" in served.err
    )
    decoder = random_model(tmp_path / "gpt2", "gpt2")
    assert "to continue a text use presk serve" in cli("run", decoder, "--text", "a").err
    with pytest.raises(presk.PreskError, match="only an encoder has a mask"):
        presk.load(decoder)([[1]], [[1]])
    assert "either --text or --data" in cli("run", folder, "--text", "a", "--data", "x.npy").err
    (folder / "vocab.txt").unlink()
    assert "a text needs a tokenizer" in cli("run", folder, "--text", "a").err
