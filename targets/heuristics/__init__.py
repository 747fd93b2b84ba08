"""Choosing a configuration. Nothing here builds IR, and no lowering or geometry imports it."""
