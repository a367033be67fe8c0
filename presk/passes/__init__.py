"""Every step between two dialects, or within one, as a registered pass."""
