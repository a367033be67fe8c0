"""Kernel to Kernel."""
