"""A sample of each released format. `python -m tests.stored.write` adds the current ones."""
