"""The dots family: few results, or a thin output, with sums that threads share."""
