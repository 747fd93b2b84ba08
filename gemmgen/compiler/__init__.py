"""From a request to a kernel.

`client` runs in the caller's process. The other modules import MLIR, whose passes can abort or
hang, so they run only in the child process that `worker` is.
"""
