"""The cpu family: packed register tiles, run on IREE's threads."""
