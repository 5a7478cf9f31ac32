"""Rewrites a graph into one with fewer layers and the same function."""
