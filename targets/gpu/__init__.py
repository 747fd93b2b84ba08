"""The parts of a GPU kernel that no vendor owns."""
