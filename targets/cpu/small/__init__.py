"""Small matrices of any size on the CPU: a table of register tiles that read them in place."""
