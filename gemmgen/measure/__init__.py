"""Runs a Sketch on scratch data, times it, and checks it against float64."""
