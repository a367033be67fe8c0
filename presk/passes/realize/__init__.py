"""Realize to Realize."""
