"""Spans, diagnostics, dimension algebra and keys: what every layer shares."""
