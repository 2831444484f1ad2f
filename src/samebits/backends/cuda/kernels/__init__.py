"""Triton kernels. Each value, and its order of summation, depends only on its own row.

They are compiled without contraction, so a multiply and an add are fused only where `tl.fma` says so.
"""
