"""Kernels for ±1 values, packed as bits: value `32 j + i` is bit `i` of word `j`, and a set bit is +1.

A packed row is zero-padded to a multiple of 16 bytes. Images are (N, H, W, words) and filters (K, R, S, words).
A GEMM is the convolution of M images of one pixel.
"""
