"""Runs exported PyTorch code in this process, and leaves none of its modules behind."""

import importlib
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def importing(folder):
    """Gives `import_module`, with the folder first on the path, as it is for a script."""
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield importlib.import_module
    finally:
        sys.dont_write_bytecode = writes
        sys.path.remove(str(folder))
        for name in (set(sys.modules) - before) & {path.stem for path in Path(folder).glob("*.py")}:
            del sys.modules[name]


def run_conformance(folder):
    """Runs each test of the folder's test_conformance.py, and returns their names."""
    with importing(folder) as load:
        module = load("test_conformance")
        names = [name for name in vars(module) if name.startswith("test_")]
        for name in names:
            getattr(module, name)()
        return names
