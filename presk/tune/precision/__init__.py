"""The precision tools: envelopes, the propagated bound, sensitivities, and a format per site."""
