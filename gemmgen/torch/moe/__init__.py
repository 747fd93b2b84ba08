"""`experts`: a whole layer of a mixture of experts."""
