"""Bundles: folders of kernels, built ahead of time for Python and for C."""
