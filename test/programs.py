"""Checks programs given as text."""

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
