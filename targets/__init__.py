"""Maps the `vector` stage onto a chip.

`chip` and the `choose` modules run in the caller's process, so they must not import MLIR.
"""
