"""Core to Core."""
