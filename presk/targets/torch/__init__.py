"""A checked program as Python files for PyTorch. Nothing here imports PyTorch."""
