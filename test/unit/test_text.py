import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models

from presk.io.chat import render_chat
from presk.io.tokenizer import TextStream, Tokenizer
from presk.serve.server import Generation
from presk.support.diagnostics import UsageError

# In a byte-level vocabulary: 20 F0 9F, 98, 80, and some ASCII.
BYTE_LEVEL = ["ĠðŁ", "ĺ", "Ģ", "a", "b", "ab", "Ġc", "<end>"]
FALLBACK = ["▁a", "b", "▁", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>"]


def tokenizer(words, decoder):
    inner = tokenizers.Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    inner.decoder = decoder
    return Tokenizer(inner.to_str(), "words")


BYTES = tokenizer(BYTE_LEVEL, decoders.ByteLevel())
PIECES = tokenizer(
    FALLBACK,
    decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    ),
)


def chunks(tokenizer, tokens, prompt=()):
    stream = TextStream(tokenizer, prompt)
    return [stream.push(token) for token in tokens] + [stream.finish()]


@pytest.mark.pitfall
def test_a_character_that_spans_tokens_comes_out_whole():
    assert chunks(BYTES, [0, 1, 2]) == ["", "", " \U0001f600", ""]


@pytest.mark.pitfall
def test_a_stream_that_is_cut_ends_in_one_replacement_character():
    assert "".join(chunks(BYTES, [0])) == " \ufffd"


def test_any_stream_joins_to_the_text_of_its_tokens():
    for tokens in np.random.default_rng(0).integers(0, 7, (300, 12)).tolist():
        assert "".join(chunks(BYTES, tokens)) == BYTES.decode(tokens)


def test_a_blank_that_the_decoder_strips_at_the_start_is_kept_after_the_prompt():
    assert "".join(chunks(PIECES, [0, 2, 2, 0, 1], prompt=[1])) == " a   ab"
    assert (
        "".join(chunks(PIECES, [3, 4, 5, 6] * 2 + [3], prompt=[0])) == "\U0001f600" * 2 + "\ufffd"
    )


@pytest.mark.parametrize(
    ("stops", "text", "count"),
    [
        ((), "aab cb", 5),
        (("b c",), "aa", 3),
        (("cb", "b cb"), "aa", 4),
        (("bb", "abx"), "aab cb", 5),
        (("a",), "", 1),
    ],
)
def test_text_ends_before_a_stop_text_or_the_end_token(stops, text, count):
    tokens = [3, 5, 6, 4, 7, 3]
    generation = Generation([3], iter(tokens), {7}, stops, BYTES)
    assert "".join(generation.text()) == text
    assert generation.generated == tokens[:count]
    assert list(Generation([3], iter(tokens), {7}, stops, BYTES).ids()) == tokens[:count]


def test_a_template_has_what_transformers_gives_it():
    template = (
        "{{ bos_token }}{% for m in messages %}\n  {% generation %}{{ m | tojson }}"
        "{% endgeneration %}{% break %}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    )
    rendered = render_chat(
        template, [{"role": "user", "content": "é <{{ 1 }}>"}], {"bos_token": "^"}
    )
    assert rendered == '^{"role": "user", "content": "é <{{ 1 }}>"}>'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% for %}", "Expected an expression"),
    ],
)
def test_a_bad_template_gives_one_message(template, cause):
    with pytest.raises(UsageError, match=f"the chat template fails: .*{cause}"):
        render_chat(template, [{"role": "user", "content": "hello"}], {})


@pytest.mark.parametrize("extra", range(4))
def test_a_prompt_that_ends_in_byte_tokens_spoils_no_later_character(extra):
    pieces, smile = tokenizer([*FALLBACK, "<0x0A>"], PIECES._inner.decoder), [3, 4, 5, 6]
    prompt = smile * 3 + [7] * extra
    assert chunks(pieces, [*smile, 7, 1], prompt) == ["", "", "", "\U0001f600", "\n", "b", ""]
