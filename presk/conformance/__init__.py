"""The conformance kit: a chip against the reference, and the executors against each other."""

from presk.conformance.kit import Finding, examine_chip

__all__ = ["Finding", "examine_chip"]
