"""The map from a Llama config and checkpoint to `llama.psk`."""

from __future__ import annotations

from pathlib import Path

from presk.models.config import Config
from presk.models.family import OTHER_HEADS, Architecture, Weight, activation, vocabulary

_HARMLESS = ("attention_dropout", "is_llama_config", "pretraining_tp")


def architecture(config: Config) -> Architecture:
    sizes = _sizes(config)
    constants = {**sizes, "EPS": config.number("rms_norm_eps", 1e-6, zero=True)}
    constants |= _rotary(config, sizes["CONTEXT"])
    width, hidden = sizes["D"], sizes["HIDDEN"]
    queries, keys = sizes["H"] * sizes["HD"], sizes["KV"] * sizes["HD"]

    tied = config.flag("tie_word_embeddings", False)
    weights, edits = vocabulary("embed_tokens.weight", (sizes["VOCAB"], width), tied)
    edits += activation(config, "hidden_act", "silu")
    weights["norm.g"] = Weight("norm.weight", (width,))
    weights["blocks.norm1.g"] = Weight("layers.{}.input_layernorm.weight", (width,))
    weights["blocks.norm2.g"] = Weight("layers.{}.post_attention_layernorm.weight", (width,))
    for leaf, name, shape, bias in (
        ("attention.query", "self_attn.q_proj", (queries, width), "attention_bias"),
        ("attention.key", "self_attn.k_proj", (keys, width), "attention_bias"),
        ("attention.value", "self_attn.v_proj", (keys, width), "attention_bias"),
        ("attention.out", "self_attn.o_proj", (width, queries), "attention_bias"),
        ("mlp.gate", "mlp.gate_proj", (hidden, width), "mlp_bias"),
        ("mlp.up", "mlp.up_proj", (hidden, width), "mlp_bias"),
        ("mlp.down", "mlp.down_proj", (width, hidden), "mlp_bias"),
    ):
        weights[f"blocks.{leaf}.w"] = Weight(f"layers.{{}}.{name}.weight", shape, transposed=True)
        if config.flag(bias, False):
            weights[f"blocks.{leaf}.b"] = Weight(f"layers.{{}}.{name}.bias", shape[:1])
    biased = ["query", "value", "out"] if config.flag("attention_bias", False) else []
    biased += ["up", "down"] if config.flag("mlp_bias", False) else []
    edits += [(f"{member} : nn.Projection", f"{member} : nn.Linear") for member in biased]

    config.require(rope_interleaved=False, partial_rotary_factor=1, add_cross_attention=False)
    config.require(is_encoder_decoder=False, pruned_heads={})
    config.finish(*_HARMLESS)
    unused = rf"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq|{OTHER_HEADS}"
    file = Path(__file__).with_suffix(".psk")
    return Architecture(file, tuple(edits), constants, weights, "model.", unused)


def _sizes(config: Config) -> dict[str, int]:
    width, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    shared = config.size("num_key_value_heads", heads)
    if heads % shared:
        config.refuse("num_key_value_heads", f"does not divide `num_attention_heads` = {heads}")
    head_width = config.size("head_dim", width // heads)
    if head_width % 2:
        config.refuse("head_dim", f"must be even for rotary positions; it is {head_width}")
    return {
        "VOCAB": config.size("vocab_size", 32000),
        "CONTEXT": config.size("max_position_embeddings", 2048),
        "LAYERS": config.size("num_hidden_layers", 32),
        "D": width,
        "H": heads,
        "KV": shared,
        "HD": head_width,
        "HIDDEN": config.size("intermediate_size", 11008),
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
