"""The Python interface: `presk.load` and `presk.compile`."""
