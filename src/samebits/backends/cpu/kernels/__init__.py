"""The kernels, in Numba. Only the compiler's process imports them; see `../library.py`.

One rule holds throughout: a value, and the order of the sums that make it, depend on its own row
alone. So there is no `fastmath`, no libm, and no choice of arithmetic by batch, thread or CPU.
"""
