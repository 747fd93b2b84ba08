"""The cpu family: packed register tiles, run by IREE's runtime."""
