"""Replays whole functions of tensors, as their allocations and launches alone."""
