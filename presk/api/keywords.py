"""Checks the keyword arguments of `load`, `compile` and what they return."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from presk.driver.options import opt_for
from presk.io.plans import read_plan, read_profile
from presk.io.realizations import read_realization
from presk.numerics.profiles import Profile
from presk.runtime.threads import MAX_THREADS
from presk.support import plugins
from presk.support.diagnostics import UsageError
from presk.tune.budget import METRICS


def plug_in(
    load: Any, insert_pass: Any, opt: Any = False, profile: Profile | None = None
) -> tuple[str, ...]:
    """Loads the files of `load=`, and returns the passes of `insert_pass=` and `opt=`."""
    if not isinstance(opt, bool | None):
        raise UsageError(f"opt must be True or False; got {opt!r}")
    paths = several("load", load, str | os.PathLike, "a path")
    inserted = several("insert_pass", insert_pass, str, "a text")
    plugins.load_files(paths)
    return (*inserted, opt_for(profile)) if opt else inserted


def machine(profile: Any, opt: Any, limits: Sequence[Any]) -> Profile | None:
    if profile is None:
        return None
    is_used = opt or any(limit is not None for limit in limits)
    if not (is_used and isinstance(profile, str | os.PathLike)):
        raise UsageError("profile= is the path of a profile, and goes with opt=True or a budget")
    return read_profile(os.fspath(profile))


def path_of(name: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or "\0" in path:
        raise UsageError(f"{name} must be a path or a name; got {value!r:.80}")
    return path


def text_or_none(name: str, value: Any) -> str | None:
    if not isinstance(value, str | None):
        raise UsageError(f"{name} must be a name; got {value!r:.80}")
    return value


def several(name: str, value: Any, kind: Any, what: str) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(item, kind) for item in items):
        raise UsageError(f"{name} must be {what} or a list of them; got {value!r}")
    return items


def realization(realize: Any) -> str:
    """A float's name, `"@FILE"`, a path, or a record as a dict."""
    if isinstance(realize, os.PathLike):
        realize = f"@{os.fspath(realize)}"
    elif isinstance(realize, Mapping):
        realize = json.dumps(dict(realize), default=repr)
    if not isinstance(realize, str):
        raise UsageError(f"realize must be a format, '@FILE' or a dict; got {realize!r}")
    return read_realization(realize)


def planned(plan: Any, realize: Any, limits: Sequence[Any]) -> Any:
    """`realize`, or in its place the realization and the layouts in the file `plan`."""
    if plan is None:
        return realize
    if realize is not None or any(limit is not None for limit in limits):
        raise UsageError("a plan has its own realization; give plan= without realize= or a budget")
    if not isinstance(plan, str | os.PathLike):
        raise UsageError(f"plan must be the path of a file; got {plan!r}")
    return read_plan(os.fspath(plan))


def budget_keywords(limits: Sequence[Any], calibration: Any, minimize: Any) -> dict[str, Any]:
    """`limits` are in the order of `METRICS`."""
    if calibration is not None and not isinstance(calibration, str | os.PathLike):
        kind = type(calibration).__name__
        raise UsageError(f"calibration must be the path of a file; got {kind}")
    given = {name: real(name, x) for name, x in zip(METRICS, limits) if x is not None}
    return given | {"calibration": calibration and os.fspath(calibration), "minimize": minimize}


def thread_count(threads: Any) -> int | None:
    return None if threads is None else natural("threads", threads, 1, MAX_THREADS)


def real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise UsageError(f"{name} must be a number; got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise UsageError(f"{name} is too large") from None


def choose(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise UsageError(
            f"{name}={value!r} is not implemented; use {' or '.join(map(repr, choices))}"
        )


def natural(name: str, value: Any, low: int = 0, high: int = 2**64 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UsageError(f"{name} must be an integer; got {value!r}")
    if not low <= int(value) <= high:
        raise UsageError(f"{name} must be from {low} to {high}; got {value}")
    return int(value)


def dimensions(dims: Mapping[str, int] | None) -> dict[str, int]:
    return {name: natural(f"the dimension {name}", n) for name, n in _by_name("dims", dims)}


def constants(consts: Mapping[str, Any]) -> tuple[tuple[str, int | float], ...]:
    for name, value in _by_name("consts", consts):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise UsageError(f"the constant {name} must be a number; got {value!r}")
    return tuple(
        (name, int(value) if isinstance(value, numbers.Integral) else float(value))
        for name, value in consts.items()
    )


def _by_name(name: str, given: Any) -> list[tuple[str, Any]]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise UsageError(f"{name} must be a dict from names to numbers; got {given!r}")
    return list(given.items())
