"""Run one from the top of a clone, as in `python -m examples.multi_lora`."""
