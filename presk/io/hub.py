"""A model's files: in a folder, or on the Hugging Face hub and in its download cache."""

from __future__ import annotations

import errno
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from presk.io.text import lines_of, read_limited_text
from presk.support.diagnostics import UsageError

MAX_JSON_BYTES = 64 << 20

_PART = r"\w[\w.-]{0,95}"
_BUSY = (429, 500, 502, 503, 504)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class HubError(UsageError):
    """The hub could not say whether it has a file."""


def is_hub_id(name: str) -> bool:
    """`OWNER/NAME`, unless OWNER is a folder here; or a bare name that is already downloaded."""
    if re.fullmatch(f"{_PART}/{_PART}", name, re.ASCII):
        return _download_folder(name).is_dir() or not os.path.isdir(name.partition("/")[0])
    return bool(re.fullmatch(_PART, name, re.ASCII)) and _download_folder(name).is_dir()


class Repository:
    """The files of the folder or hub id `name`. Only a file that is not on disk needs the hub."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._is_folder = os.path.isdir(name)

    def on_disk(self, file: str) -> Path | None:
        folder = Path(self.name) if self._is_folder else self._cached("snapshots")
        return folder / file if folder and (folder / file).is_file() else None

    def fetch(self, file: str) -> Path | None:
        """The file, downloaded if need be; None if the model has none."""
        if (path := self.on_disk(file)) or self._is_folder:
            return path
        absent = self._cached(".no_exist")
        return None if absent and (absent / file).exists() else self._download(file)

    def require(self, file: str) -> Path:
        if (path := self.fetch(file)) is None:
            raise UsageError(f"{self.name} has no {file}")
        return path

    def settings(self, file: str) -> dict[str, Any]:
        """A JSON file that a model can do without, and so can a machine that is offline."""
        try:
            path = self.fetch(file)
        except HubError:
            return {}
        return {} if path is None else read_json(path)

    def _cached(self, kind: str) -> Path | None:
        commit = self._commit()
        return None if commit is None else _download_folder(self.name) / kind / commit

    def _commit(self) -> str | None:
        try:
            return (_download_folder(self.name) / "refs" / "main").read_text().strip() or None
        except OSError:
            return None

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        # All files come from the commit of the first, whatever has been pushed since.
        commit = self._commit()
        try:
            self._announce(file, commit)
            return Path(
                hf_hub_download(self.name, file, revision=commit, cache_dir=_download_root())
            )
        except Exception as failure:
            # A mirror's 404 need not say whether the file or the model is absent.
            is_gone = isinstance(
                failure, errors.RevisionNotFoundError | errors.RepositoryNotFoundError
            )
            if isinstance(failure, errors.RemoteEntryNotFoundError) or (
                commit and _status(failure) == 404 and not is_gone
            ):
                return None
            raise HubError(f"cannot download {file} of {self.name}: {_cause(failure)}") from None

    def _announce(self, file: str, commit: str | None) -> None:
        """Unlike a download this is tried once, so having no network is reported at once."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            size = get_hf_file_metadata(hf_hub_url(self.name, file, revision=commit)).size
        except errors.RemoteEntryNotFoundError:
            return  # the download records that, and the hub is not asked again
        except errors.HfHubHTTPError as failure:
            if _status(failure) not in _BUSY:
                raise
            size = None  # the download waits and tries again
        amount = f" ({size / 1e6:,.0f} MB)" if size and size >= 1e6 else ""
        print(f"presk: downloading {file} of {self.name}{amount}", file=sys.stderr)


def _status(failure: Exception) -> int | None:
    from huggingface_hub.errors import HfHubHTTPError

    answers = (each for each in (failure, failure.__cause__) if isinstance(each, HfHubHTTPError))
    return next((answer.response.status_code for answer in answers), None)


def _cause(failure: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(failure, errors.GatedRepoError):
        return "the model is gated; accept its terms on the hub and set HF_TOKEN"
    if isinstance(failure, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "there is no such folder, and the hub has no such model (a private one needs HF_TOKEN)"
        )
    if isinstance(failure, errors.RevisionNotFoundError):
        return "the hub no longer has the revision that is on disk; `hf download` gets the newest"
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, and the file is not in the download cache"
    if status := _status(failure):
        return f"the hub answered with status {status}"
    if isinstance(failure, OSError) and (failure.filename or failure.errno in _NO_ROOM):
        return f"{failure.filename or _download_root()}: {failure.strerror}"
    return f"no connection to {constants.ENDPOINT}; check the network, or name a folder"


def _download_root() -> Path:
    """Where `huggingface_hub` keeps downloads. Importing it to ask would double a warm start."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{caches}/huggingface"
    root = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expandvars(os.path.expanduser(root or f"{home}/hub")))


def _download_folder(name: str) -> Path:
    return _download_root() / f"models--{name.replace('/', '--')}"


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files."""
    if not isinstance(document := _parse(path), dict):
        raise UsageError(f"{path} must hold a JSON object")
    return document


def read_json_list(path: Path) -> list[Any]:
    if not isinstance(document := _parse(path), list):
        raise UsageError(f"{path} must hold a JSON list")
    return document


def read_text(path: str | os.PathLike[str]) -> str:
    """With any line ends as `\\n`."""
    text = read_limited_text(path, MAX_JSON_BYTES, "a model's text files")
    return "\n".join(lines_of(text)) if "\r" in text else text


def _parse(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as failure:
        raise UsageError(f"{path} is not valid JSON: {failure}") from None
