"""The four dialects: Presk, Core, Realize and Kernel."""
