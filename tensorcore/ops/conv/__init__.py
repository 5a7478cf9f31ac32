"""Convolution: `conv2d` and its implementations."""
