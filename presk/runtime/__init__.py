"""Runs compiled artifacts. Imports no xDSL, so a warm start skips the compiler."""
