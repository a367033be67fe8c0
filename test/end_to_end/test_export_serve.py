"""The exported `generate`, against `presk serve` and the `tokenizers` library."""

import ctypes
import json
import random
import shutil
import unicodedata

import numpy as np
import pytest
import tokenizers
from exports import Builds, execute, export, presk_says, slow
from safetensors.numpy import save_file
from test_serve_program import CAUSAL, Program
from tokenizers import pre_tokenizers as splitters

from presk.export.c.tokenizer import UnsupportedError, tokenizer_tables
from presk.io.tokenizer import Tokenizer
from presk.io.vocabularies import BY_LINES
from presk.serve.sampling import Sampling
from presk.targets.c import runtime_file

VOCAB, CONTEXT, WIDTH = 331, 700, 32
SMALL = ("--chip", "portable")
"""Its tiles make the least code."""
PIECES = [
    *"abeilnstAST ''\n\r\t\u00a0\u2028\x1c\x85.,!?-019²٣éßſ字😀\\\"",
    *("the", " the", "'re", "'LL", "  ", "<end>", "<e", '*/"\\\n#x', "12345"),
]
TIMES = ("compute_s", "prefill_s", "decode_s", "compile_s", "compilations", "compiled_kernels")


def texts(count, seed=0):
    choose = random.Random(seed)
    return ["".join(choose.choices(PIECES, k=choose.randint(1, 25))) for _ in range(count)]


def trained(splitter, **options):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB - 2,
        initial_alphabet=splitters.ByteLevel.alphabet(),
        special_tokens=["<end>", "<e", '*/"\\\n#x'],
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts(300, seed=1), trainer)
    return tokenizer


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return Builds(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A Llama of one layer, for which a tenth of the tokens end a text."""
    folder = tmp_path_factory.mktemp("model") / 'a "*model\\'
    folder.mkdir()
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    config = {"model_type": "llama", "vocab_size": VOCAB, "max_position_embeddings": CONTEXT}
    config |= {"num_hidden_layers": 1, "tie_word_embeddings": True, **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": [*range(0, 300, 9)]}))
    matrices = [f"self_attn.{n}_proj" for n in "qkvo"]
    matrices += [f"mlp.{n}_proj" for n in ("gate", "up", "down")]
    shapes = {f"layers.0.{name}": (WIDTH, WIDTH) for name in matrices}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        shapes[name] = (WIDTH,)
    draw, shapes["embed_tokens"] = np.random.default_rng(0).normal, (VOCAB, WIDTH)
    tensors = {f"model.{n}.weight": draw(0, 0.5, s).astype("f4") for n, s in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    words = trained(splitters.ByteLevel(add_prefix_space=False))
    words.normalizer = tokenizers.normalizers.NFC()
    words.save(str(folder / "tokenizer.json"))
    template = '"); */ %n\\<end>{{ messages[0].content }}??/<e'
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


@pytest.fixture(scope="module")
def folder(model):
    return export(model, model.parent / "exported", "--serve", *SMALL)


@pytest.fixture(scope="module")
def generate(folder, builds):
    return builds.program(folder, "sanitized")


def document(text, *ignored):
    return {key: value for key, value in json.loads(text).items() if key not in ignored}


@pytest.mark.parametrize(
    ("length", "flags"),
    [
        (3, ("--temperature", 0)),
        (3, ("--temperature", 0.7, "--seed", 2**64 - 1, "--tokens", 150)),
        (3, ("--temperature", 3, "--top-k", 9, "--tokens", 60)),
        (3, ("--temperature", 3, "--top-p", 0.8, "--tokens", 60)),
        (3, ("--temperature", 9, "--top-k", 40, "--top-p", 0.5, "--tokens", 60)),
        (3, ("--top-k", 10**6, "--top-p", 1e-300)),
        (CONTEXT - 2, ("--tokens", 3)),
    ],
)
def test_ids_give_the_document_of_serve(model, generate, length, flags):
    ids, flags = " ".join(str(7 * n % VOCAB) for n in range(length)), ("--tokens", 16, *flags)
    served, _ = presk_says("serve", model, *SMALL, "--ids", ids, "--no-stop", "--json", *flags)
    ours = execute(*generate, "--prompt", ids, "--json", *flags).stdout
    assert list(json.loads(ours)) == list(json.loads(served))
    assert document(ours, *TIMES, "weights") == document(served, *TIMES, "weights")


@pytest.mark.parametrize("flags", [("--seed", 1), ("--chat", "--no-stop", "--tokens", 200)])
def test_text_streams_and_stops_as_in_serve(model, generate, flags):
    text = 'the e\u0301\u0323字\U0001d160 <end>*/"\\\n#x 12'
    served, _ = presk_says("serve", model, *SMALL, "--prompt", text, *flags)
    ours = execute(*generate, "--text", text, *flags)
    assert ours.stdout == served.replace("\r\n", "\n").replace("\r", "\n")
    count = int(ours.stderr.split(" generated")[0].split()[-1])
    assert count == 200 if "--no-stop" in flags else 1 < count < 100


def test_a_stop_text_cuts_where_serve_cuts(model, generate):
    flags = "--no-stop", "--tokens", 200, "--temperature", 5
    text = json.loads(execute(*generate, "--text", "a", "--json", *flags).stdout)["text"]
    stops = "--stop", text[9:12] + "never", "--stop", text[40:47], "--stop", text[41:43] + "never"
    served = presk_says("serve", model, *SMALL, "--prompt", "a", "--json", *flags, *stops)[0]
    ours = execute(*generate, "--text", "a", "--json", *flags, *stops).stdout
    assert document(ours, *TIMES, "weights") == document(served, *TIMES, "weights")
    assert json.loads(ours)["text"] == text[:40]
    for stop, shown in (text[40:47], text[:40]), (text[-4:] + "never", text):
        streamed = execute(*generate, "--text", "a", *flags, "--stop", stop).stdout
        assert streamed == f"{shown}\n".replace("\r\n", "\n").replace("\r", "\n")


def test_the_check_compares_tokens_and_scores(folder, generate):
    shutil.copy(generate[0], folder / "generate")
    assert "check passed" in execute(folder / "conformance/check.sh").stdout
    scores = (path := folder / "conformance/scores.bin").read_bytes()
    path.write_bytes(bytes([scores[0] ^ 1]) + scores[1:])
    assert "scores.bin" in execute(folder / "conformance/check.sh", status=1).stderr
    path.write_bytes(scores)


@pytest.mark.slow
def test_make_check_with_threads(folder):
    assert (
        "check passed" in execute("make", "-s", "check", "CFLAGS=-O0", "ARCH=", cwd=folder).stdout
    )


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (("--prompt", f"1 {VOCAB}"), 1, f"the token {VOCAB} at position 1 is out of range"),
        (("--prompt", "9" * 30), 1, "out of range"),
        (("--prompt", "1 -2"), 2, "got `-2`"),
        (("--prompt", "1 " * (CONTEXT + 1)), 1, f"the context holds {CONTEXT}"),
        (("--prompt", "1 2", "--tokens", CONTEXT), 1, f"ask for at most {CONTEXT - 1}"),
        (("--prompt", " "), 1, "the prompt is empty"),
        (("--text", b"a\xff"), 1, "not valid UTF-8"),
        (("--prompt", "1", "--temperature", "nan"), 1, "finite"),
        (("--prompt", "1", "--seed", "-1"), 2, "--seed takes"),
        (("--prompt", "1", "--top-k", "0"), 2, "--top-k takes"),
        (("--prompt", "1", "--top-p", "nan"), 2, "--top-p takes"),
        (("--prompt", "1", "--stop="), 2, "cannot be empty"),
        (("--prompt", "1", "--stop", b"\xc3"), 2, "not valid UTF-8"),
        (("--prompt", "1", "--tokens"), 2, "needs a value"),
        (("--prompt", "1", "--weights", "w.psk.d"), 2, "only presk can pack"),
        ((), 2, "give either"),
    ],
)
def test_bad_requests_are_refused(generate, flags, status, message):
    done = execute(*generate, *flags, status=status)
    assert message in done.stderr and not done.stdout


def test_bad_weights_are_refused(folder, generate, tmp_path):
    whole, other = ((folder / name).read_bytes() for name in ("weights.bin", "tokenizer.bin"))
    cases = [(whole[:n], "cut short") for n in (0, 7, 39, 4096, len(whole) - 1)]
    cases += [(whole + b"\0", "too long"), (other.ljust(len(whole), b"\0"), "another model's")]
    cases += [(whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:], "damaged")]
    cases += [(whole[:4] + b"\2" + whole[5:], "another version"), (b"GGUF" * 9, "not a file that")]
    for data, message in cases:
        (tmp_path / "w").write_bytes(data)
        done = execute(*generate, "--prompt", "1", "--weights", tmp_path / "w", status=2)
        assert message in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("target", "build"), [("c", "gcc-O3"), ("llvm", "clang-O0")])
def test_a_budget_and_a_shorter_context(model, builds, tmp_path, target, build):
    budget, flags = ("--budget-kl", 0.05), ("--tokens", 40, "--seed", 4, "--json")
    folder = export(model, tmp_path, "--serve", "--dim", "T=50", *budget, target=target)
    served, _ = presk_says("serve", model, "--ids", "5 6", "--no-stop", *budget, *flags)
    generate = builds.program(folder, build)
    ours = execute(*generate, "--prompt", "5 6", *flags).stdout
    assert document(ours, *TIMES, "weights") == document(served, *TIMES, "weights")
    assert "certificate" in json.loads(ours)
    assert "context of 50" in execute(*generate, "--prompt=1", "--tokens=51", status=1).stderr


@pytest.mark.parametrize(
    ("window", "mask", "target"),
    [(6, CAUSAL, "c"), slow(None, CAUSAL, "llvm"), slow(None, "", "c"), slow(6, "", "llvm")],
)
def test_a_program_draws_its_own_tokens(cli, builds, tmp_path, window, mask, target):
    lm = Program(cli, tmp_path, window, mask)
    generate = builds.program(
        export(lm.path, tmp_path / "out", "--serve", *SMALL, target=target), "plain"
    )
    for flags, expected in {
        ("--seed", 5): lm.expected(10, seed=5),
        ("--temperature", 0): lm.expected(10, 0),
        ("--temperature", 4): lm.expected(10, 4),
        ("--temperature", 4, "--top-k", 3): lm.expected(10, 4, top=3),
    }.items():
        said = execute(*generate, "--prompt", "1 2 3", "--tokens", 10, "--json", *flags).stdout
        report = json.loads(said)
        assert report["generated"] == expected
        assert (report["cached"], report["window"], report["text"]) == (bool(mask), window, None)
    assert "no tokenizer" in execute(*generate, "--text", "a", status=2).stderr

    # Another checkpoint of the same program is packed on loading.
    lm.weights = {name: -2 * array[::-1] for name, array in lm.weights.items()}
    data = b"".join(lm.weights[name].tobytes() for name in ("table", "place", "head"))
    (path := tmp_path / "w.psk.d").write_bytes(b"PSKD\1\0\10\0\0\0params M\1" + bytes(7) + data)
    said = execute(*generate, "--prompt", "1 2 3", "--tokens", 10, "--weights", path).stdout
    assert list(map(int, said.split())) == lm.expected(10)


@pytest.mark.slow
def test_c_packs_nibbles_into_panels_as_presk_does(builds, tmp_path):
    (path := tmp_path / "lm.psk").write_text(RECURRENT, "utf-8")
    quant = {"table": {"bits": 4, "over": 1}, "head": {"bits": 4, "over": 0}}
    record = {"default": "f32", "order": {"kind": "standard"}, "quant": quant}
    (tmp_path / "r.json").write_text(json.dumps(record))
    realize, other = ("--realize", f"@{tmp_path / 'r.json'}"), tmp_path / "other.psk.d"
    for seed, weights in enumerate((tmp_path / "w.psk.d", other)):
        presk_says("run", path, "--entry", "M.init", "--seed", seed, "-o", weights)
    folder = export(path, tmp_path / "out", "--serve", "--dim", "T=99", *realize, *SMALL)
    flags = "--prompt", "1 5 2", "--tokens", 90, "--weights", other
    served, _ = presk_says("serve", path, *realize, *SMALL, *flags)
    assert execute(*builds.program(folder, "plain"), *flags).stdout == served


def test_a_context_needs_a_length(cli, tmp_path):
    lm = Program(cli, tmp_path)
    text = lm.path.read_text("utf-8").replace("dim T <= 12", "dim T")
    lm.path.write_text(text.replace(" + place[seq: 0..T]", ""), "utf-8")
    outcome = cli("export", lm.path, "--target", "c", "--serve", "-o", tmp_path / "out")
    assert outcome.code == 1 and "[E8009]" in outcome.err and "--dim T=N" in outcome.err


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    sources = "presk_tokenizer.c", "presk_rt.c", "presk_libm.c"
    for name in (*sources, "presk_tokenizer.h", "presk_rt.h"):
        (folder / name).write_text(runtime_file(name), "utf-8")
    execute("gcc", "-shared", "-fPIC", *sources, "-o", "text.so", "-lm", cwd=folder)
    loaded = ctypes.CDLL(str(folder / "text.so"))
    loaded.presk_text_encode.restype = ctypes.c_char_p
    return loaded


def c_encoder(library, tokenizer):
    file = bytes(4096) + tokenizer_tables(tokenizer).tobytes()

    def encode(text):
        tokens, count, data = ctypes.POINTER(ctypes.c_int32)(), ctypes.c_int64(), text.encode()
        places = ctypes.byref(tokens), ctypes.byref(count)
        problem = library.presk_text_encode(file, data, ctypes.c_size_t(len(data)), 0, *places)
        return problem.decode() if problem else tokens[: count.value]

    return encode


def by_lines(numbers):
    split = splitters.Split(tokenizers.Regex(BY_LINES % numbers), "isolated")
    return splitters.Sequence([split, splitters.ByteLevel(add_prefix_space=False, use_regex=False)])


@pytest.mark.parametrize(
    "splitter",
    [
        splitters.ByteLevel(add_prefix_space=False),
        splitters.Sequence([splitters.Digits(True), splitters.ByteLevel(add_prefix_space=False)]),
        splitters.Sequence([splitters.Digits(False), splitters.ByteLevel(add_prefix_space=True)]),
        by_lines("{1,3}"),
        by_lines(""),
    ],
)
def test_the_tokenizer_agrees_with_the_library(library, splitter):
    inner = trained(splitter, ignore_merges="{1,3}" in repr(splitter))
    inner.add_tokens(["the<", "s t"])  # these are looked for after the special ones
    around = [("<end>", 0), ("<e", 1)]
    inner.post_processor = tokenizers.processors.TemplateProcessing("<e $A <end>", None, around)
    encode = c_encoder(library, tokenizer := Tokenizer(inner.to_str(), "trained"))
    for text in (*texts(1500), "the" * 20000):
        assert encode(text) == tokenizer.encode(text), repr(text[:200])


def test_nfc_agrees_with_the_library(library):
    inner, choose = trained(by_lines("")), random.Random(0)
    inner.normalizer = tokenizers.normalizers.NFC()
    inner.add_tokens(["é!"])
    encode = c_encoder(library, Tokenizer(inner.to_str(), "trained"))
    every = [chr(code) for code in range(0x30000) if not 0xD800 <= code < 0xE000]
    marks = [c for c in every if unicodedata.combining(c)]
    wholes = [c for c in every if not unicodedata.is_normalized("NFD", c)]
    common = [*"aeo <>!\u0300\u0301\u0302\u0323\u0338\u0345\u1100\u1161\u11a8가", "<end>"]
    pools = common, common, marks, [c for c in wholes if not "가" < c <= "힣"]
    mixed = ["".join(choose.choice(choose.choice(pools)) for _ in range(8)) for _ in range(3000)]
    apart = unicodedata.normalize("NFD", "".join(wholes))
    for text in (*mixed, " ".join(wholes), apart, "a" + "".join(marks) * 9, "e\u0301!<end>\u0338"):
        assert encode(text) == inner.encode(text).ids, ascii(text[:40])


def test_what_the_tokenizer_cannot_do_is_refused():
    inner = trained(by_lines(""))
    inner.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(UnsupportedError, match="Lowercase"):
        tokenizer_tables(Tokenizer(inner.to_str(), "trained"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_tokenizers(library, name):
    from presk.models import resolve

    tokenizer = resolve(name).model.tokenizer
    encode, choose = c_encoder(library, tokenizer), random.Random(0)
    wild = ("".join(chr(choose.randrange(0xD000)) for _ in range(9)) for _ in range(5000))
    for text in (*texts(5000), *wild, runtime_file("generate.c"), "<|endoftext|>a<|im_start|>"):
        assert encode(text) == tokenizer.encode(text), repr(text[:200])


def test_serve_samples_as_binary64_does_next_to_a_boundary():
    logits = np.random.default_rng(0).normal(0, 2, 5000).astype(np.float32)
    running = np.cumsum(np.exp(logits.astype(np.float64) / 0.7))
    for token in np.argsort(logits)[-200:].tolist():
        boundary = running[token] / running[-1]
        assert Sampling(0.7).choose(logits, iter([boundary - 1e-11])) == token
        assert Sampling(0.7).choose(logits, iter([boundary + 1e-11])) > token


def test_the_nucleus_ends_where_it_does_in_binary64():
    logits = np.sort(np.random.default_rng(0).normal(0, 2, 5000).astype(np.float32))[::-1]
    running = np.cumsum(np.exp(logits.astype(np.float64) / 0.7))
    for last in range(50):
        for change, token in (-1e-11, last), (1e-11, last + 1):
            sampling = Sampling(0.7, top_p=running[last] / running[-1] + change)
            assert sampling.choose(logits, iter([1 - 1e-9])) == token


RECURRENT = """
dim B
dim T

module M {
  param table : ℝ[9, c: 4]  init = normal(std = 1.0)
  param head : ℝ[4, vocab: 9]  init = normal(std = 1.0)
}

fn draw(θ : params M, k : key, ids : idx[9][batch: B, seq: T]) -> idx[9][batch: B] uses Rand =
  let x = sin(cumsum(axis seq, embed(θ.table, ids)))
  let p = softmax(axis seq2, ein[batch, seq, seq2](x * x), where = causal_mask(seq: T, window: 3))
  sample(k, (ein[batch, seq, c](p * x) · θ.head)[seq: -1])

inference serve {
  model = M
  weights = "w"
}
"""


@pytest.mark.slow
def test_state_that_is_overwritten(builds, tmp_path):
    (path := tmp_path / "lm.psk").write_text(RECURRENT, "utf-8")
    presk_says("run", path, "--entry", "M.init", "-o", tmp_path / "w.psk.d")
    folder = export(path, tmp_path / "out", "--serve", "--dim", "T=2000", *SMALL)
    flags = "--prompt", "1 5 2 " * 250, "--tokens", 700, "--seed", 2
    served, _ = presk_says("serve", path, *SMALL, *flags)
    assert execute(*builds.program(folder, "sanitized"), *flags).stdout == served
