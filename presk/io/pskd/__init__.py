"""`.psk.d` files: equal-sized samples of one Presk type. Only `samples` and `codes` need NumPy."""
