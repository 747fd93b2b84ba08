"""AMD's cards: their waves, loads and atoms."""
