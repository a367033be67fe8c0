"""The reference interpreter: the exact meaning of Core, on python-flint."""

from presk.interp.certify import Certificate, Unproved, certify_function
from presk.interp.digits import format_real
from presk.interp.evaluate import run_function
from presk.interp.reals import to_float64

__all__ = [
    "Certificate",
    "Unproved",
    "certify_function",
    "format_real",
    "run_function",
    "to_float64",
]
