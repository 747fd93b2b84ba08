"""The tiny family: a block takes many whole matrices of one exact shape."""
