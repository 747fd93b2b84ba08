"""Runs the compiler's own GPU LLVM IR on the CPU, lane by lane.

Only the vendor's intrinsics are replaced. That checks indexing, masks, lane layouts and barriers,
but not LLVM's GPU back end, the driver or speed. The hopper family's TMA and wgmma are not here.
"""
