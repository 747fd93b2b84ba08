"""Reads a problem from hipblaslt-bench's own flags."""
