"""The map from a GPT-2 config and checkpoint to `gpt2.psk`."""

from __future__ import annotations

from pathlib import Path

from presk.models.config import Config
from presk.models.family import (
    OTHER_HEADS,
    Architecture,
    Weight,
    activation,
    norm_weights,
    vocabulary,
)

_HARMLESS = (
    *("classifier_dropout", "hidden_dropout"),
    *("n_ctx", "reorder_and_upcast_attn", "summary_activation", "summary_first_dropout"),
    *("summary_proj_to_labels", "summary_type", "summary_use_proj"),
)


def architecture(config: Config) -> Architecture:
    vocab, context = config.size("vocab_size", 50257), config.size("n_positions", 1024)
    width = config.size("n_embd", 768)
    hidden = config.size("n_inner", 4 * width)
    constants = {
        "VOCAB": vocab,
        "CONTEXT": context,
        "LAYERS": config.size("n_layer", 12),
        **config.heads("n_head", 12, width),
        "HIDDEN": hidden,
        "EPS": config.number("layer_norm_epsilon", 1e-5, zero=True),
        "DROP_EMBEDDING": config.number("embd_pdrop", 0.1, zero=True),
        "DROP_ATTENTION": config.number("attn_pdrop", 0.1, zero=True),
        "DROP_BRANCH": config.number("resid_pdrop", 0.1, zero=True),
    }
    tied = config.flag("tie_word_embeddings", True)
    weights, edits = vocabulary("wte.weight", (vocab, width), tied)
    edits += activation(config, "activation_function", "gelu_new")
    if not config.flag("scale_attn_weights", True):
        edits.append(("attention(q, k, v,", "attend(nn.scores(q, k), v,"))
        edits.append(("scores(q, k)", "scores(q, k, scale = real(1))"))
    config.require(scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    config.require(is_encoder_decoder=False, pruned_heads={}, n_special=0)
    config.finish(*_HARMLESS, "predict_special_tokens")

    weights["position"] = Weight("wpe.weight", (context, width))
    weights |= _layers(width, hidden)
    unused = rf"h\.\d+\.attn\.(masked_)?bias|{OTHER_HEADS}"
    file = Path(__file__).with_suffix(".psk")
    return Architecture(file, tuple(edits), constants, weights, "transformer.", unused)


def _layers(width: int, hidden: int) -> dict[str, Weight]:
    weights = {}
    norms = {"norm": "ln_f", "blocks.norm1": "h.{}.ln_1", "blocks.norm2": "h.{}.ln_2"}
    for leaf, name in norms.items():
        weights |= norm_weights(leaf, name, width)
    for leaf, name, shape, columns in (
        ("attention.query", "attn.c_attn", (width, 3 * width), (0, width)),
        ("attention.key", "attn.c_attn", (width, 3 * width), (width, 2 * width)),
        ("attention.value", "attn.c_attn", (width, 3 * width), (2 * width, 3 * width)),
        ("attention.out", "attn.c_proj", (width, width), None),
        ("mlp.up", "mlp.c_fc", (width, hidden), None),
        ("mlp.down", "mlp.c_proj", (hidden, width), None),
    ):
        weights[f"blocks.{leaf}.w"] = Weight(f"h.{{}}.{name}.weight", shape, columns=columns)
        weights[f"blocks.{leaf}.b"] = Weight(f"h.{{}}.{name}.bias", shape[1:], columns=columns)
    return weights
