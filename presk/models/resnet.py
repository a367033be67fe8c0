"""The map from a ResNet config and checkpoint to `resnet.psk`."""

from __future__ import annotations

from pathlib import Path

from presk.models.config import Config
from presk.models.family import KERNEL_ORDER, Architecture, Edit, Weight, activation

_REDUCTION = 4
_NORM = {"g": "weight", "b": "bias", "centre": "running_mean", "variance": "running_var"}

_BASIC: list[Edit] = [
    ("Pointwise{In, Mid, 1}", "Convolution{In, Mid, 3, S, 1}"),
    ("Convolution{Mid, Mid, 3, S, 1}", "Convolution{Mid, Out, 3, 1, 1}"),
    ("  use third : Pointwise{Mid, Out, 1}\n", ""),
    ("third.apply(relu(second.apply(relu(first.apply(x)))))", "second.apply(relu(first.apply(x)))"),
]
_EARLY_STRIDE: list[Edit] = [
    ("Pointwise{In, Mid, 1}", "Pointwise{In, Mid, S}"),
    ("Convolution{Mid, Mid, 3, S, 1}", "Convolution{Mid, Mid, 3, 1, 1}"),
]


def architecture(config: Config) -> Architecture:
    widths = config.sizes("hidden_sizes", (256, 512, 1024, 2048))
    depths = config.sizes("depths", (3, 4, 6, 3))
    is_basic = config.choice("layer_type", ("basic", "bottleneck"), "bottleneck") == "basic"
    colours, width = config.size("num_channels", 3), config.size("embedding_size", 64)
    classes, stride = len(config.labels()), 1 + config.flag("downsample_in_first_stage", False)
    is_early = config.flag("downsample_in_bottleneck", False)
    edits = list(_BASIC if is_basic else _EARLY_STRIDE if is_early else [])
    # Within a branch transformers has `relu`, whatever the config says.
    for old, new in activation(config, "hidden_act", "relu"):
        edits += [(old + place, new + place) for place in ("stem", "shortcut", "x + ")]
    config.finish("out_features", "out_indices", "stage_names")

    constants = {"CLASSES": classes, "COLOURS": colours, "STEM": width, "STRIDE1": stride}
    weights = _convolution("stem", "embedder.embedder", (width, colours, 7, 7))
    for n, (out, depth) in enumerate(zip(widths, depths), 1):
        if not (middle := out if is_basic else out // _REDUCTION):
            config.refuse("hidden_sizes", f"must be at least {_REDUCTION} in a bottleneck")
        constants |= {f"C{n}": out, f"M{n}": middle, f"REST{n}": depth - 1}
        entry, rest = (f"encoder.stages.{n - 1}.layers.{layer}" for layer in ("0", "{}"))
        weights |= _branch(f"entry{n}", entry, (width, middle, out), is_basic)
        weights |= _branch(f"rest{n}", rest, (out, middle, out), is_basic, range(1, depth))
        if (width, stride) == (out, 1):
            edits.append(("Entry{STEM, M1, C1, STRIDE1}", "Block{C1, M1}"))
        else:
            weights |= _convolution(f"entry{n}.shortcut", f"{entry}.shortcut", (out, width, 1, 1))
        width, stride = out, 2
    weights["head.w"] = Weight("classifier.1.weight", (classes, width), transposed=True)
    weights["head.b"] = Weight("classifier.1.bias", (classes,))
    file, unused = Path(__file__).with_suffix(".psk"), r".+\.num_batches_tracked"
    return Architecture(file, tuple(edits), constants, weights, "resnet.", unused, is_vision=True)


def _branch(
    leaf: str, name: str, widths: tuple[int, int, int], is_basic: bool, layers: range | None = None
) -> dict[str, Weight]:
    (before, middle, out), weights = widths, dict[str, Weight]()
    bottleneck = (middle, before, 1, 1), (middle, middle, 3, 3), (out, middle, 1, 1)
    shapes = ((middle, before, 3, 3), (out, middle, 3, 3)) if is_basic else bottleneck
    for n, (member, shape) in enumerate(zip(("first", "second", "third"), shapes)):
        weights |= _convolution(f"{leaf}.branch.{member}", f"{name}.layer.{n}", shape, layers)
    return weights


def _convolution(
    leaf: str, name: str, shape: tuple[int, ...], layers: range | None = None
) -> dict[str, Weight]:
    axes = (1, 0) if shape[-1] == 1 else KERNEL_ORDER
    return {
        f"{leaf}.conv.w": Weight(f"{name}.convolution.weight", shape, axes=axes, layers=layers),
        **{
            f"{leaf}.norm.{own}": Weight(f"{name}.normalization.{stored}", shape[:1], layers=layers)
            for own, stored in _NORM.items()
        },
    }
