"""A model's tokenizer files and chat templates, against what transformers makes of them."""

import json

import pytest
import transformers

from presk.io import vocabularies
from presk.io.chat import render_chat
from presk.io.hub import HubError, Repository
from presk.io.tokenizer import Tokenizer
from presk.io.tokenizer_files import TokenizerFiles
from presk.support.diagnostics import UsageError

MERGES = ["a b", "Ġ a", "1 2", "Ã ©", "#a b"]
WORDS = [*vocabularies.BYTE_OF, "#a", *(pair.replace(" ", "") for pair in MERGES)]
WORDS += ["<|endoftext|>", "<s>"]
PIECES = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "<s>",
    "a",
    "##b",
    "A",
    "e",
    "é",
    "1",
    "##2",
]
TEXTS = ["", "ab a12", "Ab e\u0301 字", "<s>a<|endoftext|> <new> b[SEP]<late>"]
NEW = {"content": "<new>", "special": True, "normalized": False, "lstrip": True}
TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ image_token }}|{{ cls_token }}"


def save(folder, model_type, **files):
    files = {"config": {"model_type": model_type}, **files}
    if model_type == "bert":
        (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n", "utf-8")
    else:
        files["vocab"] = {word: n for n, word in enumerate(WORDS)}
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), "utf-8")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return TokenizerFiles(Repository(str(folder)), model_type)


def compare(folder, model_type):
    files = TokenizerFiles(Repository(str(folder)), model_type)
    ours, theirs = files.tokenizer(True), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text), text
        for side in ("left", "right"):
            theirs.truncation_side = side
            cut = theirs.encode(text, truncation=True, max_length=4)
            assert ours.encode_within(text, 4, side) == (cut, len(theirs.encode(text)))
    chat = [{"role": "user", "content": "a"}]
    expected = theirs.apply_chat_template(chat, chat_template=TOKENS, tokenize=False)
    assert render_chat(TOKENS, chat, files.special_tokens) == expected
    return theirs


@pytest.mark.parametrize(
    ("model_type", "files"),
    [
        ("gpt2", {}),
        ("qwen2", {}),
        ("bert", {}),
        ("gpt2", {"tokenizer_config": {"add_prefix_space": True, "pad_token": "<s>"}}),
        ("gpt2", {"tokenizer_config": {"add_bos_token": True, "bos_token": "<s>"}}),
        ("gpt2", {"tokenizer_config": {"extra_special_tokens": {"image_token": "<s>"}}}),
        ("gpt2", {"tokenizer_config": {"added_tokens_decoder": {str(len(WORDS)): NEW}}}),
        ("gpt2", {"special_tokens_map": {"eos_token": {"content": "<s>"}}}),
        ("gpt2", {"added_tokens": {"<late>": len(WORDS) + 1, "<new>": len(WORDS)}}),
        ("bert", {"tokenizer_config": {"do_lower_case": False, "cls_token": "<s>"}}),
    ],
)
def test_the_older_files(tmp_path, model_type, files):
    save(tmp_path, model_type, **files)
    compare(tmp_path, model_type)


def test_a_token_that_only_the_config_adds(tmp_path):
    save(tmp_path, "gpt2")
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    config = {"added_tokens_decoder": {str(len(WORDS)): NEW}, "pad_token": "<s>"}
    save(tmp_path / "saved", "gpt2", tokenizer_config=config)
    assert compare(tmp_path / "saved", "gpt2").encode("<new><s>") == [len(WORDS), len(WORDS) - 1]


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\r\n  {%- if m.name is defined %}named{% endif %}\n{% continue %}"
        "{% endfor %}{{ tools }} {{ documents }} {{ add_generation_prompt }}\n",
        "{{ messages | tojson(false, 1, (';', '='), true) }}{{ messages | tojson(indent=2) }}",
        "{% set x = 1 %}{%- generation -%} {% set x = 2 %}a{% endgeneration %}{{ x }}"
        "{{ '{% generation %}' }}",
        "{% set n = namespace(a=1) %}{% for m in messages %}{% set n.a = n.a + 1 %}{% endfor %}"
        "{{ n.a }}{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ strftime_now('%f') | length }}",
    ],
)
@pytest.mark.parametrize("place", ["text", "list", "file"])
def test_a_template_renders_as_in_transformers(tmp_path, template, place):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": template}]
    given = {"text": template, "list": named, "file": "no"}[place]
    files = save(tmp_path, "gpt2", tokenizer_config={"chat_template": given})
    if place == "file":
        (tmp_path / "chat_template.jinja").write_bytes(template.encode())
    chat = [{"role": "user", "content": "é <{{ 1 }}>", "name": None}]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert render_chat(files.chat_template, chat, files.special_tokens) == expected


@pytest.mark.parametrize(
    "template", ["{{ dict.clear(messages[0]) }}", "{{ namespace(__html__=1) }}"]
)
def test_what_transformers_keeps_from_a_template_is_refused(template):
    with pytest.raises(UsageError, match="the chat template fails"):
        render_chat(template, [{"role": "user", "content": "a"}], {})


def test_the_hub_is_asked_for_the_template_file_but_need_not_answer(tmp_path):
    class Hub(Repository):
        def fetch(self, file):
            if file == "chat_template.jinja" and not is_online:
                raise HubError("no connection")
            return tmp_path / file

        def on_disk(self, file):
            return None

    save(tmp_path, "gpt2", tokenizer_config={"chat_template": "older"})
    (tmp_path / "chat_template.jinja").write_text("newer")
    for is_online in (True, False):
        found = TokenizerFiles(Hub("owner/name"), "gpt2").chat_template
        assert found == ("newer" if is_online else "older")


@pytest.mark.parametrize(("model_type", "name"), [("gpt2", "merges.txt"), ("bert", "vocab.txt")])
def test_a_bom_and_blanks_change_nothing(tmp_path, model_type, name):
    files, path = save(tmp_path, model_type), tmp_path / name
    clean = files.tokenizer(True).description()
    path.write_text(path.read_text("utf-8").replace("\n", " \r\n") + " \n\n", "utf-8-sig")
    assert files.tokenizer(True).description() == clean


def test_bad_files_are_refused(tmp_path):
    files = save(tmp_path, "gpt2", tokenizer_config={"added_tokens_decoder": {"x": 1}})
    with pytest.raises(UsageError, match="added_tokens_decoder"):
        files.tokenizer(False)
    (tmp_path / "merges.txt").write_text("a b c\n")
    with pytest.raises(UsageError, match="two tokens on a line"):
        files.tokenizer(False)
    panics = vocabularies.of_bytes({"type": "Precompiled", "precompiled_charsmap": "AA=="})
    with pytest.raises(UsageError, match=r"x\.json is not a tokenizer"):
        Tokenizer(json.dumps(panics), "x.json")
