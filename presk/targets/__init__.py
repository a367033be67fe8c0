"""Printers from Kernel to code for a machine."""
