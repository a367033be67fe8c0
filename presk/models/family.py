"""What a family makes of a config: a variant of its source, constants and a map of weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from presk.models.config import Config

Edit = tuple[str, str]
"""A piece of a family's source, and what a variant has in its place."""

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "nn.gelu_tanh",
    "gelu_pytorch_tanh": "nn.gelu_tanh",
    "relu": "relu",
    "silu": "nn.silu",
    "swish": "nn.silu",
}

KERNEL_ORDER = (2, 3, 1, 0)
"""From a stored convolution's [out, in, height, width] to the standard library's order."""

OTHER_HEADS = r"(score|classifier|qa_outputs|multiple_choice_head)\..+"


@dataclass(frozen=True)
class Weight:
    """Where a checkpoint keeps one leaf. `{}` in `name` is the layer's number in a stack."""

    name: str
    shape: tuple[int, ...]
    """Of the tensor as it is stored."""
    transposed: bool = False
    columns: tuple[int, int] | None = None
    """The part of the last axis that is the leaf."""
    alias: str | None = None
    """The other name of a tied weight."""
    axes: tuple[int, ...] | None = None
    """The stored axes in the leaf's order. Those left out have the length 1."""
    layers: range | None = None
    """The numbers of a stack's layers, if they are not 0 to `LAYERS` − 1."""

    @property
    def is_stacked(self) -> bool:
        return "{}" in self.name


@dataclass(frozen=True)
class Architecture:
    file: Path
    edits: tuple[Edit, ...]
    constants: Mapping[str, int | float]
    weights: Mapping[str, Weight]
    """By leaf path."""
    prefix: str
    """What a checkpoint may put before each name."""
    unused: str
    """A pattern for the tensors that are no parameters: buffers, and heads of other tasks."""
    old_names: tuple[tuple[str, str], ...] = ()
    """How a name may end in an older checkpoint, and how it ends in `weights`."""
    is_encoder: bool = False
    """Whether `forward` gives hidden states, not the logits of the next token."""
    is_vision: bool = False
    """Whether `forward` takes pixels and gives the logits of classes."""

    @property
    def layers(self) -> int:
        return int(self.constants["LAYERS"])

    @property
    def has_dropout(self) -> bool:
        """Whether a constant `DROP_…` is above 0, for the source's function `dropping` to apply."""
        return any(rate for name, rate in self.constants.items() if name.startswith("DROP_"))

    def plain_name(self, stored: str) -> str:
        """The name in `weights` of a checkpoint's tensor."""
        for old, new in self.old_names:
            if stored.endswith(old):
                stored = stored.removesuffix(old) + new
        return stored.removeprefix(self.prefix)

    def source(self) -> str:
        text = self.file.read_text("utf-8")
        for old, new in self.edits:
            assert old in text, f"{self.file.name} has no `{old}`"
            text = text.replace(old, new)
        return text

    def path(self) -> str:
        """A file that holds `source()`, for diagnostics to point into."""
        if not self.edits:
            return str(self.file)
        from presk.runtime.cache import DiskCache

        return str(DiskCache().source_file(self.file.stem, self.source().encode()))


def activation(config: Config, field: str, default: str) -> list[Edit]:
    """The edit that gives a source written with `default` the activation that `field` names."""
    old, new = ACTIVATIONS[default], ACTIVATIONS[config.choice(field, ACTIVATIONS, default)]
    return [] if old == new else [(f"{old}(", f"{new}(")]


def norm_weights(leaf: str, name: str, width: int) -> dict[str, Weight]:
    """Of a `LayerNorm` of PyTorch."""
    return {
        f"{leaf}.g": Weight(f"{name}.weight", (width,)),
        f"{leaf}.b": Weight(f"{name}.bias", (width,)),
    }


def linear_weights(
    leaf: str, name: str, shape: tuple[int, int], is_biased: bool = True
) -> dict[str, Weight]:
    """Of a `Linear` of PyTorch, whose `shape` is outputs by inputs."""
    weights = {f"{leaf}.w": Weight(f"{name}.weight", shape, transposed=True)}
    return weights | ({f"{leaf}.b": Weight(f"{name}.bias", shape[:1])} if is_biased else {})


def vocabulary(
    name: str, shape: tuple[int, int], tied: bool
) -> tuple[dict[str, Weight], list[Edit]]:
    """The embedding and the head: one leaf if they are tied, else two."""
    if tied:
        return {"embedding": Weight(name, shape, alias="lm_head.weight")}, []
    weights = {"embedding": Weight(name, shape), "head": Weight("lm_head.weight", shape)}
    return weights, [("param embedding :", "param embedding, head :"), ("* embedding)", "* head)")]


def with_constants(source: str, values: Mapping[str, int | float]) -> str:
    """`source` with `values` written into its `const` lines."""

    def write(line: re.Match[str]) -> str:
        if line["name"] not in values:
            return line[0]
        value = values[line["name"]]
        code = f"{line['head']}{float(value) if line['f64'] else value!r}"
        return f"{code + ' ':<{len(line['code'])}}{line['comment']}" if line["comment"] else code

    head = r"(?P<head>const (?P<name>\w+)(?P<f64> : f64)? = )"
    return re.sub(rf"(?m)^(?P<code>{head}.*?)(?P<comment>--.*)?$", write, source)
