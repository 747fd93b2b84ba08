"""Calls that Hypothesis draws: `cases` describes one, `operands` builds it, `oracle` answers it."""
