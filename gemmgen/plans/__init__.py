"""Plans: kernels that are chosen and compiled ahead of their calls."""
