"""Target-independent rewrites, the schedules, and the reading of their result."""
