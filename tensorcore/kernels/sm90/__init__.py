"""Hopper kernels: `wgmma`, TMA, clusters and warp specialization."""
