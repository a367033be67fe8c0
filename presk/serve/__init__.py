"""Generating tokens and text from a model or from a program's `inference serve` block."""
