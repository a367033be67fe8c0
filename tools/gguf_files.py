"""Writes a GPT-2 or Llama checkpoint as a GGUF file, for llama.cpp to run in a benchmark.

The file has no tokenizer: the benchmarks feed token ids.
"""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf

if TYPE_CHECKING:
    import torch


def gguf_file(model: str, precision: str, folder: Path) -> Path:
    """The file in `folder`, written if need be.

    `precision` is F32, F16 or a preset such as Q8_0. Q8_0+f16 keeps the head in f16.
    """
    path = folder / f"{model.strip('/').replace('/', '--')}-{precision}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.{os.getpid()}")
        if precision in ("F32", "F16"):
            import torch
            from transformers import AutoModelForCausalLM

            network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            _write(network, precision, partial)
        else:
            _quantize(gguf_file(model, "F32", folder), precision, partial)
        partial.replace(path)
    return path


def _quantize(source: Path, preset: str, path: Path) -> None:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    body, _, head = preset.partition("+")
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{body}"]
    if head:
        kind = gguf.GGMLQuantizationType[head.upper()]
        settings.token_embedding_type = settings.output_tensor_type = kind
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp failed to quantize {source} to {preset}")


def _write(network: Any, precision: str, path: Path) -> None:
    config = network.config
    writer = gguf.GGUFWriter(path, config.model_type)
    _describe(writer, config)
    half = precision == "F16"
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if half else gguf.LlamaFileType.ALL_F32)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers
    )
    for stored, parameter in network.named_parameters():
        name = names.get_name(stored, try_suffixes=(".weight", ".bias"))
        assert name is not None, f"GGUF has no name for {stored}"
        tensor = _arranged(name, parameter.detach(), config)
        is_narrowed = half and tensor.ndim == 2 and not name.startswith("position_embd")
        writer.add_tensor(name, (tensor.half() if is_narrowed else tensor).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _arranged(name: str, tensor: torch.Tensor, config: Any) -> torch.Tensor:
    if config.model_type == "gpt2":
        return tensor.T if name.startswith("blk.") and tensor.ndim == 2 else tensor
    if ".attn_q." not in name and ".attn_k." not in name:
        return tensor
    # llama.cpp turns neighbours within a head, where transformers turns its two halves.
    return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
