"""GPT-2 and SmolLM2 from the hub against transformers."""

import json

import pytest
import transformers
from hub_models import GPT2, SMOLLM2, gap, oracle, oracle_greedy, oracle_logits

import presk

TEXT = (
    "A compiler turns a program into machine code. This one reads neural networks that are written"
    " as mathematics, proves that they never look ahead, and only then keeps what they have already"
    " computed. Café, 東京 and 😀 are in this text to give the tokenizer some work to do as well."
)


@pytest.fixture(scope="module", params=[GPT2, SMOLLM2])
def loaded(request):
    name = request.param
    return name, presk.load(name), oracle(name), transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.pitfall
def test_logits_agree_and_pieces_change_no_bit(loaded):
    _, model, network, tokenizer = loaded
    ids = tokenizer(TEXT * 2).input_ids[:64]
    logits = model([ids])
    assert gap(logits, oracle_logits(network, [ids])) < 1e-4
    for piece in (1, 7, 64):
        sequence = model.sequence()
        for start in range(0, 64, piece):
            last = sequence.feed(ids[start : start + piece])
            assert last.tobytes() == logits[0, len(sequence) - 1].tobytes()


def test_a_long_context_agrees(loaded):
    _, model, network, tokenizer = loaded
    ids = tokenizer(TEXT * 10).input_ids[:530]
    assert gap(model.sequence().feed(ids), oracle_logits(network, [ids])[0, -1]) < 1e-4


def test_greedy_text_is_that_of_transformers(loaded, cli):
    name, model, network, tokenizer = loaded
    prompt = "The capital of France is"
    expected = oracle_greedy(network, tokenizer(prompt).input_ids, 24)
    text = tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert model.generate(prompt, tokens=24, temperature=0) == text
    served = cli("serve", name, "--prompt", prompt, "--tokens", 24, "--temperature", 0)
    assert (served.code, served.out) == (0, text + "\n")


def test_a_chat_is_that_of_transformers_and_ends_at_the_end_token(cli):
    question, tokenizer = (
        "What is the capital of France?",
        transformers.AutoTokenizer.from_pretrained(SMOLLM2),
    )
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = oracle_greedy(oracle(SMOLLM2), prompt, 40)
    assert expected[-1] == tokenizer.eos_token_id
    served = cli("serve", SMOLLM2, "--chat", "--prompt", question, "--temperature", 0, "--json")
    document = json.loads(served.out)
    assert (document["prompt"], document["generated"]) == (prompt, expected)
    assert document["text"] == tokenizer.decode(expected[:-1])
