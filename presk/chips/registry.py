"""The chips and the classes of fused op, by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from presk.chips.contract import Contract
from presk.chips.cpu import CpuShim, UnfusedShim
from presk.chips.engine import EngineShim
from presk.chips.reference import ReferenceShim
from presk.chips.shim import Answer, Shim, checked
from presk.dialects.realize import ALONE, CLASSES
from presk.numerics.cpus import CPUS
from presk.support import plugins
from presk.support.chip_names import is_engine
from presk.support.diagnostics import UsageError

_CHIPS: dict[str, Callable[[], Shim]] = {
    "cpu": CpuShim,
    **{level: partial(CpuShim, level) for level in CPUS},
    "unfused": UnfusedShim,
    "reference": ReferenceShim,
    "engine": EngineShim,
}
BUILT_IN = tuple(_CHIPS)
_ANSWERS = {"cpu": CpuShim.ANSWERS, "unfused": UnfusedShim.ANSWERS}


def chip_names() -> list[str]:
    return list(_CHIPS)


def find_chip(name: str) -> Shim:
    if is_engine(name):
        return _exhaustive(name, EngineShim(name))
    if name not in _CHIPS:
        plugins.load_installed()
    if name not in _CHIPS:
        raise UsageError(f"there is no chip `{name}`; the chips are {', '.join(_CHIPS)}")
    return _exhaustive(name, _CHIPS[name]())


def register_chip(name: str, factory: Callable[[], Shim]) -> None:
    """Makes `--chip NAME` compile for the shim that `factory` makes."""
    if name in _CHIPS:
        raise UsageError(f"there is already a chip `{name}`")
    _exhaustive(name, factory())
    _CHIPS[name] = factory


def register_class(name: str, description: str, answers: Mapping[str, Answer]) -> None:
    """Adds a class of fused op, with the answers of `cpu` (every level of it) and `unfused`."""
    if name in CLASSES or name == ALONE or not name.isidentifier():
        raise UsageError(f"a new class cannot be named `{name}`: it is taken, or no identifier")
    for chip in (*_ANSWERS, *answers):
        if chip not in _ANSWERS:
            raise UsageError(
                f"the class `{name}` answers for `{chip}`; only cpu and unfused need it"
            )
        if not isinstance(answers.get(chip), Answer):
            raise UsageError(f"the chip `{chip}` does not answer for the class `{name}`")
    CLASSES[name] = description
    for chip, table in _ANSWERS.items():
        table[name] = answers[chip]


@contextmanager
def registered() -> Iterator[None]:
    """Forgets at its end the chips and classes that were registered within it."""
    tables: list[dict] = [_CHIPS, CLASSES, *_ANSWERS.values()]
    before = [set(table) for table in tables]
    try:
        yield
    finally:
        for table, names in zip(tables, before):
            for name in set(table) - names:
                del table[name]


def _exhaustive(name: str, shim: object) -> Shim:
    if not isinstance(shim, Shim):
        raise UsageError(f"the chip `{name}` is no Shim")
    if unknown := set(shim.ANSWERS) - set(CLASSES):
        raise UsageError(f"the chip `{name}` answers for the unknown class `{min(unknown)}`")
    for kind in CLASSES:
        if not isinstance(shim, ReferenceShim) and not isinstance(shim.ANSWERS.get(kind), Answer):
            raise UsageError(f"the chip `{name}` does not answer for the class `{kind}`")
        checked(
            shim, "supports", shim.supports(kind), Answer, "Native(), Decompose() or Refuse(why)"
        )
    checked(shim, "numerics", shim.numerics(), Contract | None, "a Contract or None")
    checked(shim, "rules", shim.rules(), Iterable, "a list of Rule")
    if shim.level not in (levels := ("cpu", *CPUS)):
        raise UsageError(
            f"the chip `{name}` has the level `{shim.level}`; the levels are {', '.join(levels)}"
        )
    return shim
