"""Launches a Kernel from its interface and a value for each of its fields."""
