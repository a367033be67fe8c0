"""Searches that measure: budgets and precision."""
