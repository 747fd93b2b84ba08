"""Runs the compiler's own GPU LLVM IR on the CPU, lane by lane.

Only the vendor's intrinsics and inline assembly are replaced. That checks indexing, masks, lane
layouts, barriers and asynchronous copies, but not LLVM's GPU back end, the driver or speed.
"""
