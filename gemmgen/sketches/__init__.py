"""A call with no arrays, whose sizes may be ranges: what plans, bundles and lines hold."""
