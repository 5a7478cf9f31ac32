"""Compiles kernels with no GPU, and caches them. All use of Numba's internals outside `ptx/` is here."""
