"""Kernels that multiply on CUDA cores."""
