import os

import pytest

from presk.support.diagnostics import UsageError
from presk.support.files import atomic_file, write_atomically


def test_a_failed_write_leaves_the_old_contents_and_nothing_else(tmp_path):
    path = tmp_path / "out"
    write_atomically(path, b"old")
    with pytest.raises(KeyboardInterrupt), atomic_file(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == ["out"]


def test_links_and_permissions_survive(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize("name", ["missing/out", "."])
def test_an_unwritable_path_is_named(tmp_path, name):
    with pytest.raises(UsageError, match=f"cannot write {tmp_path}"):
        write_atomically(tmp_path / name, b"")
