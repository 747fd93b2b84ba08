"""Turns Python functions of NumPy's elementwise functions into formulas."""
