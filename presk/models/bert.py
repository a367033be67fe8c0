"""The map from a BERT config and checkpoint to `bert.psk`."""

from __future__ import annotations

from pathlib import Path

from presk.models.config import Config
from presk.models.family import (
    OTHER_HEADS,
    Architecture,
    Weight,
    activation,
    linear_weights,
    norm_weights,
)

_HARMLESS = (
    *("attention_probs_dropout_prob", "hidden_dropout_prob", "classifier_dropout"),
    *("tie_word_embeddings", "directionality", "pooler_fc_size", "pooler_num_attention_heads"),
    *("pooler_num_fc_layers", "pooler_size_per_head", "pooler_type", "eos_token_ids"),
    *("sbert_ce_default_activation_function", "sentence_transformers"),
)
_OLD_NAMES = (("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias"))


def architecture(config: Config) -> Architecture:
    vocab, types = config.size("vocab_size", 30522), config.size("type_vocab_size", 2)
    width = config.size("hidden_size", 768)
    context = config.size("max_position_embeddings", 512)
    hidden = config.size("intermediate_size", 3072)
    constants = {
        "VOCAB": vocab,
        "TYPES": types,
        "CONTEXT": context,
        "LAYERS": config.size("num_hidden_layers", 12),
        **config.heads("num_attention_heads", 12, width),
        "HIDDEN": hidden,
        "EPS": config.number("layer_norm_eps", 1e-12, zero=True),
    }
    edits = activation(config, "hidden_act", "gelu")
    config.require(position_embedding_type="absolute", is_decoder=False, pruned_heads={})
    config.require(add_cross_attention=False, is_encoder_decoder=False)
    config.finish(*_HARMLESS)

    weights = {
        "embedding": Weight("embeddings.word_embeddings.weight", (vocab, width)),
        "token_type": Weight("embeddings.token_type_embeddings.weight", (types, width)),
        "position": Weight("embeddings.position_embeddings.weight", (context, width)),
        **_layers(width, hidden),
    }
    unused = rf"embeddings\.(position|token_type)_ids|(pooler|cls)\..+|{OTHER_HEADS}"
    file = Path(__file__).with_suffix(".psk")
    return Architecture(
        file, tuple(edits), constants, weights, "bert.", unused, _OLD_NAMES, is_encoder=True
    )


def _layers(width: int, hidden: int) -> dict[str, Weight]:
    weights, layer = {}, "encoder.layer.{}"
    for leaf, name in (
        ("norm", "embeddings"),
        ("blocks.norm1", f"{layer}.attention.output"),
        ("blocks.norm2", f"{layer}.output"),
    ):
        weights |= norm_weights(leaf, f"{name}.LayerNorm", width)
    for leaf, name, shape in (
        ("attention.query", "attention.self.query", (width, width)),
        ("attention.key", "attention.self.key", (width, width)),
        ("attention.value", "attention.self.value", (width, width)),
        ("attention.out", "attention.output.dense", (width, width)),
        ("mlp.up", "intermediate.dense", (hidden, width)),
        ("mlp.down", "output.dense", (width, hidden)),
    ):
        weights |= linear_weights(f"blocks.{leaf}", f"{layer}.{name}", shape)
    return weights
