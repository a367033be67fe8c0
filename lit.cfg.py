# ruff: noqa: F821  (lit provides `config`)
import os
import sys
from pathlib import Path

import lit.formats

root = Path(__file__).parent
config.name = "presk"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".psk"]
config.excludes = ["Inputs"]
config.test_source_root = str(root)
config.test_exec_root = str(root / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.environment["PRESK_CACHE"] = str(root / "build" / "lit" / "cache")
config.environment["PYTHONPATH"] = str(root)
config.environment["PYTHONUTF8"] = "1"
# The expected vector widths and tiles must not depend on the machine that runs the tests.
config.environment["PRESK_CPU"] = "portable"
config.environment["PYTHONPATH"] = str(root)
