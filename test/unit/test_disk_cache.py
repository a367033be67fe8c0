import os
import subprocess
import sys

import numpy as np
import pytest

from presk.runtime.cache import DiskCache, key_of
from presk.support.diagnostics import UsageError

KEY = key_of("an entry")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PRESK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def store(key, data, kind="code"):
    return DiskCache().write(kind, key, len(data), [data[:5], data[5:]])


@pytest.mark.parametrize("size", [0, 1, 8, 4096, 4099, (16 << 20) - 1, 16 << 20, (17 << 20) + 3])
def test_an_entry_is_read_as_it_was_written(size):
    data = np.random.default_rng(0).bytes(size)
    assert DiskCache().read("code", KEY) is None
    assert store(KEY, data)
    assert bytes(DiskCache().read("code", KEY)) == data


def flipped(data, place):
    changed = bytearray(data)
    changed[place] ^= 1
    return bytes(changed)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data + b"\0" * 8,
        lambda data: bytes(len(data)),
        lambda data: data[4096:8192] + data[:4096] + data[8192:],
        *(lambda data, n=n: flipped(data, n) for n in (0, 5000, 10000, -48, -40, -1)),
    ],
)
def test_a_damaged_entry_is_absent(folder, damage):
    store(KEY, np.random.default_rng(0).bytes(10001))
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert DiskCache().read("code", KEY) is None


def test_an_entry_under_another_name_is_absent(folder):
    store(KEY, b"contents")
    (folder / f"{KEY}.code").rename(folder / f"{key_of('another')}.code")
    assert DiskCache().read("code", key_of("another")) is None


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setenv("PRESK_CACHE_LIMIT", "10K")
    keys = [key_of(n) for n in range(4)]
    for age, key in enumerate(keys[:3]):
        store(key, bytes(3000))
        os.utime(folder / f"{key}.code", (age, age))
    held = DiskCache().read("code", keys[0])
    store(keys[3], bytes(3000))
    assert [DiskCache().read("code", key) is not None for key in keys] == [True, False, True, True]
    assert not store(KEY, bytes(11 << 10))
    assert len(DiskCache().clear()) == 3
    assert bytes(held) == bytes(3000)


def test_a_write_that_was_abandoned_is_removed(folder):
    folder.mkdir()
    old, fresh = folder / ".presk-01.tmp", folder / ".presk-02.tmp"
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    store(KEY, b"contents")
    assert (old.exists(), fresh.exists()) == (False, True)


def test_a_cache_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file, not a folder")
    assert not store(KEY, b"contents")
    assert DiskCache().read("code", KEY) is None
    assert DiskCache().source_file("variant", b"text").read_bytes() == b"text"


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("PRESK_CACHE_LIMIT", "plenty")
    with pytest.raises(UsageError, match=r"PRESK_CACHE_LIMIT .* `plenty`"):
        DiskCache()


def test_processes_may_write_read_and_clear_at_once():
    script = """
from presk.runtime.cache import DiskCache, key_of
hits = 0
for n in range(300):
    data = bytes([n % 5]) * 50000
    DiskCache().write("code", key_of(n % 5), len(data), [data])
    found = DiskCache().read("code", key_of(n % 5))
    assert found is None or found == data
    hits += found is not None
    if n % 50 == 0:
        DiskCache().clear()
assert hits
"""
    environment = os.environ | {"PRESK_CACHE_LIMIT": "160K"}
    processes = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in "ab"]
    assert [process.wait() for process in processes] == [0, 0]


def test_info_and_clear_touch_only_presks_files(cli, folder):
    assert "total: 0 entries, 0 B of at most 20.0 GiB" in cli("cache", "info").out
    store(KEY, bytes(2000), "weights")
    (folder / "notes.txt").write_text("mine")
    info = cli("cache", "info").out
    assert f"folder: {folder}\n" in info
    assert "packed weights: 1 entry, 2.0 KiB" in info
    assert cli("cache", "clear").out.startswith("removed 1 entry")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_user_without_a_home_has_a_temporary_cache(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRESK_CACHE", "~no-such-user/presk")
    assert DiskCache().write("facts", key_of("homeless"), 2, [b"ab"])
    assert DiskCache().read("facts", key_of("homeless")) == b"ab"
    assert not list(tmp_path.iterdir())


def test_a_forked_child_that_ends_leaves_its_parents_temporary_folder():
    script = """
import os, sys
from presk.runtime.cache import _temporary_folder
folder = _temporary_folder()
os.wait() if os.fork() else sys.exit()
print(folder if folder.exists() else "", end="")
"""
    folder = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert folder and not os.path.exists(folder)
