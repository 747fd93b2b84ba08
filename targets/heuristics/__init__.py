"""Choosing a configuration. Nothing here builds IR, and no lowering imports it."""
