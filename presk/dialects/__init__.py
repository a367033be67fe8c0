"""The dialects: Presk, Core, Realize and Kernel in turn, and the engine's jobs."""
