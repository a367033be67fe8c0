"""Elementary functions as machine recipes."""

exp = log = sin = cos = tanh = erf = sigmoid = gelu = abs
