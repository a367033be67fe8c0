"""Measures this machine, fits the cost models to it, and plans layouts with them."""
