"""The map from a Llama, Mistral or Qwen2 config and checkpoint to `llama.psk`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from presk.models.config import MAX_SIZE, Config
from presk.models.family import (
    OTHER_HEADS,
    Architecture,
    Weight,
    activation,
    linear_weights,
    vocabulary,
)

_HARMLESS = ("is_llama_config", "pretraining_tp")
_ATTENTION = ("attention.query", "attention.key", "attention.value", "attention.out")
_MLP = ("mlp.gate", "mlp.up", "mlp.down")

# What a config means by leaving a size out.
_LLAMA = {"VOCAB": 32000, "CONTEXT": 2048, "HIDDEN": 11008}
_MISTRAL = {"VOCAB": 32000, "CONTEXT": 131072, "HIDDEN": 14336, "KV": 8}
_QWEN2 = {"VOCAB": 151936, "CONTEXT": 32768, "HIDDEN": 22016, "KV": 32}

_WINDOWED = [
    (
        "const LAYERS",
        "const WINDOW = 4096        -- the positions that each one sees\nconst LAYERS",
    ),
    ("causal_mask(seq: T)", "causal_mask(seq: T, window: WINDOW)"),
]


def architecture(config: Config) -> Architecture:
    biased = _ATTENTION * config.flag("attention_bias", False)
    return _variant(config, _LLAMA, biased + _MLP * config.flag("mlp_bias", False), None)


def mistral(config: Config) -> Architecture:
    """A window that is null is none, and one that is not stated is the first Mistral's."""
    window = None if config.is_null("sliding_window") else config.size("sliding_window", 4096)
    config.require(attention_bias=False, mlp_bias=False)
    return _variant(config, _MISTRAL, (), window)


def qwen2(config: Config) -> Architecture:
    layers, window = config.size("num_hidden_layers", 32), None
    if config.flag("use_sliding_window", False) and not config.is_null("sliding_window"):
        window = config.size("sliding_window", 4096)
    first = config.among("max_window_layers", range(MAX_SIZE + 1), 28)
    if window and 0 < first < layers:
        config.refuse("max_window_layers", "is not implemented; all layers or none have a window")
    window = window if first == 0 else None
    config.require_all("layer_types", "sliding_attention" if window else "full_attention")
    config.require(use_mrope=False)
    return _variant(config, _QWEN2, _ATTENTION[:3], window, "sliding_window")


def _variant(
    config: Config,
    defaults: Mapping[str, int],
    biased: tuple[str, ...],
    window: int | None,
    *harmless: str,
) -> Architecture:
    sizes = _sizes(config, defaults)
    constants = {**sizes, "EPS": config.number("rms_norm_eps", 1e-6, zero=True)}
    constants["DROP_ATTENTION"] = config.number("attention_dropout", 0.0, zero=True)
    constants |= _rotary(config, sizes["CONTEXT"])
    width, hidden = sizes["D"], sizes["HIDDEN"]
    queries, keys = sizes["H"] * sizes["HD"], sizes["KV"] * sizes["HD"]

    tied = config.flag("tie_word_embeddings", False)
    weights, edits = vocabulary("embed_tokens.weight", (sizes["VOCAB"], width), tied)
    edits += activation(config, "hidden_act", "silu")
    weights["norm.g"] = Weight("norm.weight", (width,))
    weights["blocks.norm1.g"] = Weight("layers.{}.input_layernorm.weight", (width,))
    weights["blocks.norm2.g"] = Weight("layers.{}.post_attention_layernorm.weight", (width,))
    for leaf, name, shape in (
        ("attention.query", "self_attn.q_proj", (queries, width)),
        ("attention.key", "self_attn.k_proj", (keys, width)),
        ("attention.value", "self_attn.v_proj", (keys, width)),
        ("attention.out", "self_attn.o_proj", (width, queries)),
        ("mlp.gate", "mlp.gate_proj", (hidden, width)),
        ("mlp.up", "mlp.up_proj", (hidden, width)),
        ("mlp.down", "mlp.down_proj", (width, hidden)),
    ):
        weights |= linear_weights(f"blocks.{leaf}", f"layers.{{}}.{name}", shape, leaf in biased)
    # `key` and `gate` are declared together with `value` and `up`.
    members = [m for leaf in biased if (m := leaf.partition(".")[2]) not in ("key", "gate")]
    edits += [(f"{member} : nn.Projection", f"{member} : nn.Linear") for member in members]
    if window is not None and window < sizes["CONTEXT"]:
        constants["WINDOW"] = window
        edits += _WINDOWED

    config.require(rope_interleaved=False, partial_rotary_factor=1, add_cross_attention=False)
    config.require(is_encoder_decoder=False, pruned_heads={})
    config.finish(*_HARMLESS, *harmless)
    unused = rf"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq|{OTHER_HEADS}"
    file = Path(__file__).with_suffix(".psk")
    return Architecture(file, tuple(edits), constants, weights, "model.", unused)


def _sizes(config: Config, defaults: Mapping[str, int]) -> dict[str, int]:
    width, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    shared = config.size(
        "num_key_value_heads",
        heads if config.is_null("num_key_value_heads") else defaults.get("KV", heads),
    )
    if heads % shared:
        config.refuse("num_key_value_heads", f"does not divide `num_attention_heads` = {heads}")
    head_width = config.size("head_dim", width // heads)
    if head_width % 2:
        config.refuse("head_dim", f"must be even for rotary positions; it is {head_width}")
    return {
        "VOCAB": config.size("vocab_size", defaults["VOCAB"]),
        "CONTEXT": config.size("max_position_embeddings", defaults["CONTEXT"]),
        "LAYERS": config.size("num_hidden_layers", 32),
        "D": width,
        "H": heads,
        "KV": shared,
        "HD": head_width,
        "HIDDEN": config.size("intermediate_size", defaults["HIDDEN"]),
    }


def _rotary(config: Config, context: int) -> dict[str, int | float]:
    """Older configs have `rope_theta` and `rope_scaling`; newer ones only `rope_parameters`."""
    older, newer = config.section("rope_scaling"), config.section("rope_parameters")
    rope = newer if older.is_empty else older
    base = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    constants: dict[str, int | float] = {"BASE": base}
    kinds = ("default", "linear", "llama3")
    kind = rope.choice("rope_type", kinds, rope.choice("type", kinds, "default"))
    if kind == "linear":
        # No wave turns at all in 0 positions, so each is stretched.
        constants |= {"STRETCH": rope.number("factor"), "TRAINED": 0}
    if kind == "llama3":
        slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if fast <= slow:
            rope.refuse("high_freq_factor", f"must exceed `low_freq_factor` = {slow}")
        trained = rope.size("original_max_position_embeddings", context)
        constants |= {"STRETCH": rope.number("factor"), "TRAINED": trained}
        constants |= {"SLOW": slow, "FAST": fast}
    rope.require(partial_rotary_factor=1)
    rope.finish()
    return constants
