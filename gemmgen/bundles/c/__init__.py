"""The header and the sources of a bundle. The `.c` files here go into those whole."""
