"""presk: a compiler for neural networks written as mathematics over the reals."""
