"""Finds and imports plug-ins: installed packages, and the files of `--load`.

Like Python's modules, plug-ins belong to the process. The installed ones are imported only when
something asks for a name that presk lacks, so that a command which needs none pays nothing.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

from presk import universe as own
from presk.support.diagnostics import PreskError, UsageError
from presk.support.source import MAX_SOURCE_BYTES, read_source

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "xdsl.universe"
_TABLES = {
    "all_passes": "pass",
    "all_dialects": "dialect",
    "all_targets": "target",
    "all_frontends": "front end",
}


class PluginError(UsageError):
    """A plug-in is missing, or at fault. The message names it."""


@dataclass(frozen=True)
class Plugin:
    name: str
    """Its entry point's, or its file's as it was given."""
    package: str
    """The top-level module that holds its code."""
    universe: Any
    identity: str
    """Differs between any two versions and places of it."""
    path: str | None = None
    """Of a file."""


_lock, _undo = threading.RLock(), ExitStack()
_plugins: list[Plugin] = []
_searched = False


def loaded() -> tuple[Plugin, ...]:
    return tuple(_plugins)


def load_installed() -> None:
    global _searched
    with _lock:
        if _searched:
            return
        _searched = True
        try:
            for point in _entry_points():
                package, identity = point.module.partition(".")[0], _identity(point)
                with guard(f"the plug-in `{point.name}` cannot be loaded", package):
                    _add(Plugin(point.name, package, point.load(), identity))
        except BaseException:
            unload()
            raise


def load_files(paths: Iterable[str | os.PathLike[str]]) -> None:
    """A file that is loaded already is run again only if it has changed."""
    with _lock:
        for name in [os.fspath(each) for each in paths]:
            path, text = os.path.realpath(name), _read(name)
            earlier = next((p for p in _plugins if p.path == path), None)
            if earlier is not None and earlier.identity == _digest(text):
                continue
            if earlier is not None:
                _remove(earlier)
            load_installed()
            _run_file(name, path, text)


def unload() -> None:
    """Forgets every plug-in. The installed ones come back when they are next needed."""
    global _searched
    with _lock:
        _undo.close()
        _plugins.clear()
        _searched = False


def owner(table: str, name: str) -> Plugin | None:
    """The plug-in whose universe has `name` in `table`, such as `all_passes`."""
    return next((p for p in _plugins if name in getattr(p.universe, table, ())), None)


def _entry_points() -> list[EntryPoint]:
    from importlib.metadata import entry_points

    points = (p for p in entry_points(group=GROUP) if p.module != "xdsl.universe")
    return sorted(points, key=lambda point: (point.name, point.value))


def _identity(point: EntryPoint) -> str:
    """Found without importing the plug-in."""
    from importlib.machinery import PathFinder

    spec, dist = PathFinder.find_spec(point.module.partition(".")[0]), point.dist
    release = dist and (dist.version, dist.read_text("RECORD"))
    return _digest(repr((point.name, point.value, spec and spec.origin, release)).encode())


def _read(name: str) -> bytes:
    try:
        text = read_source(name)
    except OSError as failure:
        raise PluginError(f"the plug-in `{name}` cannot be read: {failure.strerror}") from None
    if len(text) > MAX_SOURCE_BYTES:
        raise PluginError(f"the plug-in `{name}` is over the limit of {MAX_SOURCE_BYTES >> 20} MiB")
    return text


def _run_file(name: str, path: str, text: bytes) -> None:
    module = ModuleType(f"__presk_plugin_{_digest(os.fsencode(path))[:12]}")
    module.__file__ = path
    # Dataclasses look their module up, and the file may import its neighbours.
    sys.modules[module.__name__] = module
    if (folder := os.path.dirname(path)) not in sys.path:
        sys.path.append(folder)
    with guard(f"the plug-in `{name}` cannot be loaded", module.__name__):
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
        if not hasattr(module, "UNIVERSE"):
            raise UsageError("it must set `UNIVERSE = Universe(…)`")
        _add(Plugin(name, module.__name__, module.UNIVERSE, _digest(text), path))


def _add(plugin: Plugin) -> None:
    from xdsl.universe import XDSL_UNIVERSE, Universe

    if not isinstance(universe := plugin.universe, Universe):
        raise UsageError(f"it gives a {type(universe).__name__} in place of a `Universe`")
    presks = {"all_passes": own.PASSES, "all_dialects": own.DIALECTS, "all_frontends": ("psk",)}
    for table, kind in _TABLES.items():
        for name in getattr(universe, table):
            if other := owner(table, name):
                raise clash(kind, name, other)
            if name in presks.get(table, ()):
                raise clash(kind, name, None)
            if name in getattr(XDSL_UNIVERSE, table):
                raise UsageError(f"the name of its {kind} `{name}` is taken by xDSL")
    # xDSL's own class holds tables only. Ours also has ops and chips to put in place.
    if installed := getattr(universe, "installed", None):
        _undo.enter_context(installed(plugin.name))
    _plugins.append(plugin)
    _sources()


def _remove(plugin: Plugin) -> None:
    others = [each for each in _plugins if each is not plugin]
    _undo.close()
    _plugins.clear()
    for each in others:
        _add(each)


def clash(kind: str, name: str, other: Plugin | None) -> UsageError:
    taker = "presk" if other is None else f"the plug-in `{other.name}`"
    return UsageError(f"the name of its {kind} `{name}` is taken by {taker}")


# What compiled code depends on


def files_key() -> list[tuple[str, str]]:
    """The loaded files, which are part of every cache key."""
    return [(plugin.path, plugin.identity) for plugin in _plugins if plugin.path]


def fingerprint() -> dict[str, Any]:
    """Of the plug-ins as this process has imported them. It is JSON."""
    load_installed()
    return {"installed": [p.identity for p in _plugins if not p.path], "sources": _sources()}


def is_current(stored: dict[str, Any]) -> bool:
    """Whether a `fingerprint` still fits the disk. No plug-in is imported."""
    return stored["installed"] == list(map(_identity, _entry_points())) and all(
        _file_digest(path) == digest for path, digest in stored["sources"].items()
    )


def _sources() -> dict[str, str | None]:
    """The plug-ins' modules and data, and every module of the user's that they may have used."""
    packages = {plugin.package for plugin in _plugins if not plugin.path}
    paths = [path for plugin in _plugins for path in getattr(plugin.universe, "files", ())]
    sources = {path: _file_digest(path) for path in map(os.path.abspath, paths)}
    for name, module in list(sys.modules.items()):
        package, path = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and (package in packages or _is_the_users(package, path)):
            sources[path] = _first_digest(path)
    return sources


def _is_the_users(package: str, path: str) -> bool:
    if package in sys.stdlib_module_names or package.startswith("__"):
        return False
    return package != "presk" and "site-packages" not in path and "dist-packages" not in path


@cache
def _first_digest(path: str) -> str | None:
    """Python imports a module once, so a later edit is not what this process runs."""
    return _file_digest(path)


def _file_digest(path: str) -> str | None:
    try:
        with open(path, "rb") as file:
            return _digest(file.read())
    except OSError:
        return None


def _digest(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()


# Failures


@contextmanager
def guard(what: str, package: str | None) -> Iterator[None]:
    """Reports any failure of the code in `package` in one line that starts with `what`."""
    try:
        yield
    except UsageError as failure:
        raise PluginError(f"{what}: {failure}") from failure.__cause__
    except (PreskError, MemoryError, BrokenPipeError):
        raise
    except (Exception, SystemExit) as failure:
        place = next((at for name, at in _frames(failure) if name == package), "")
        raise PluginError(f"{what}: {cause_of(failure)}{place}") from failure


@contextmanager
def blamed() -> Iterator[None]:
    """Around presk's own code, which may call a plug-in's or meet what it made."""
    try:
        yield
    except Exception as failure:
        if (fault := blame(failure)) is None:
            raise
        raise fault from failure


def blame(failure: Exception) -> PluginError | None:
    """None if no plug-in can be the cause, or the failure has its message already."""
    if not _plugins or isinstance(failure, PreskError | MemoryError | BrokenPipeError):
        return None
    names = {plugin.package: plugin.name for plugin in _plugins}
    for package, place in _frames(failure):
        if package in names:
            return PluginError(f"the plug-in `{names[package]}` raised {cause_of(failure)}{place}")
    suspects = " or ".join(f"`{plugin.name}`" for plugin in _plugins)
    return PluginError(f"presk failed, perhaps through the plug-in {suspects}: {cause_of(failure)}")


def cause_of(failure: BaseException) -> str:
    text = str(failure).strip().partition("\n")[0]
    return type(failure).__name__ + (text and f": {text}")


def _frames(failure: BaseException) -> list[tuple[str, str]]:
    """The package and the place of each call that `failure` passed, the innermost first."""
    frames, step = [], failure.__traceback__
    while step is not None:
        package = str(step.tb_frame.f_globals.get("__name__")).partition(".")[0]
        frames.append((package, f" ({step.tb_frame.f_code.co_filename}:{step.tb_lineno})"))
        step = step.tb_next
    return frames[::-1]
