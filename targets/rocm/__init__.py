"""AMD's cards: the staged and tiny families on MFMA and WMMA."""
