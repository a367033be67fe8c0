"""The map from a ViT config and checkpoint to `vit.psk`."""

from __future__ import annotations

from pathlib import Path

from presk.models.config import Config
from presk.models.family import (
    KERNEL_ORDER,
    Architecture,
    Weight,
    activation,
    linear_weights,
    norm_weights,
)

_HARMLESS = (
    *("attention_probs_dropout_prob", "hidden_dropout_prob", "encoder_stride"),
    *("pooler_act", "pooler_output_size"),
)


def architecture(config: Config) -> Architecture:
    width = config.size("hidden_size", 768)
    size, patch = config.size("image_size", 224), config.size("patch_size", 16)
    if patch > size:
        config.refuse("patch_size", f"exceeds `image_size` = {size}")
    classes, colours = len(config.labels()), config.size("num_channels", 3)
    hidden, tokens = config.size("intermediate_size", 3072), (size // patch) ** 2 + 1
    constants = {
        "CLASSES": classes,
        "SIZE": size,
        "COLOURS": colours,
        "PATCH": patch,
        "TOKENS": tokens,
        "LAYERS": config.size("num_hidden_layers", 12),
        **config.heads("num_attention_heads", 12, width),
        "HIDDEN": hidden,
        "EPS": config.number("layer_norm_eps", 1e-12, zero=True),
    }
    edits = activation(config, "hidden_act", "gelu")
    if not (has_biases := config.flag("qkv_bias", True)):
        edits.append(("value : nn.Linear", "value : nn.Projection"))
    config.require(pruned_heads={}, add_cross_attention=False, is_encoder_decoder=False)
    config.finish(*_HARMLESS)

    projection, kernel = "embeddings.patch_embeddings.projection", (width, colours, patch, patch)
    weights = {
        "first": Weight("embeddings.cls_token", (1, 1, width), axes=(1, 2)),
        "position": Weight("embeddings.position_embeddings", (1, tokens, width), axes=(1, 2)),
        "patches.w": Weight(f"{projection}.weight", kernel, axes=KERNEL_ORDER),
        "patches.b": Weight(f"{projection}.bias", (width,)),
        **linear_weights("head", "classifier", (classes, width)),
        **_layers(width, hidden, has_biases),
    }
    file, unused = Path(__file__).with_suffix(".psk"), r"pooler\..+|embeddings\.mask_token"
    return Architecture(file, tuple(edits), constants, weights, "vit.", unused, is_vision=True)


def _layers(width: int, hidden: int, has_biases: bool) -> dict[str, Weight]:
    weights, layer = {}, "encoder.layer.{}"
    for leaf, name in (
        ("norm", "layernorm"),
        ("blocks.norm1", f"{layer}.layernorm_before"),
        ("blocks.norm2", f"{layer}.layernorm_after"),
    ):
        weights |= norm_weights(leaf, name, width)
    for leaf, name, shape, is_biased in (
        ("attention.query", "attention.attention.query", (width, width), has_biases),
        ("attention.key", "attention.attention.key", (width, width), has_biases),
        ("attention.value", "attention.attention.value", (width, width), has_biases),
        ("attention.out", "attention.output.dense", (width, width), True),
        ("mlp.up", "intermediate.dense", (hidden, width), True),
        ("mlp.down", "output.dense", (width, hidden), True),
    ):
        weights |= linear_weights(f"blocks.{leaf}", f"{layer}.{name}", shape, is_biased)
    return weights
