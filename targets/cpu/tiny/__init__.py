"""Exact shapes on the CPU: register tiles straight from the operands, with no edges to mask."""
