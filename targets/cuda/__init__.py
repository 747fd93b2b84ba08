"""NVIDIA's cards: their threads, copies and atoms, and the hopper family."""
