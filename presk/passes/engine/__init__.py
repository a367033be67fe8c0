"""From Realize to the engine dialect, and on to the words of its tables."""
