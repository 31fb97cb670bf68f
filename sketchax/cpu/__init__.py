"""Workarounds that make the CPU fast: for matmuls, attention, XLA's options and the allocator.

None changes a result beyond rounding, and none applies on an accelerator. Skip this package unless you tune for CPUs.
"""
