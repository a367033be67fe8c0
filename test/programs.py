"""Checks programs given as text."""

from pathlib import Path

from presk.frontend import check_program
from presk.support.diagnostics import PreskError


def checked(text, path="test.psk", **consts):
    return check_program(path, consts, text)


def diagnostics(text, path="test.psk", **consts):
    try:
        return checked(text, path, **consts).warnings
    except PreskError as failure:
        return failure.diagnostics


def codes(text, path="test.psk", **consts):
    return " ".join(diagnostic.code for diagnostic in diagnostics(text, path, **consts))


def labelled(text, label):
    return text.encode()[label.span.start : label.span.end].decode()


SERVED = """
fn next(θ : params LM, ids : idx[12][batch: B, seq: T]) -> idx[12][batch: B] =
  argmax(forward(θ, ids)[seq: -1])

inference serve {
  model = LM
  weights = "lm.npz"
}
"""


def write_served(cli):
    """Among the stored samples: `served.psk`, which is `lm.psk` with a block, and its weights."""
    source = Path("lm.psk").read_text("utf-8")
    Path("served.psk").write_text(source + SERVED, "utf-8")
    assert cli("run", "lm.psk", "--entry", "LM.init", "--out", "lm.npz").code == 0
