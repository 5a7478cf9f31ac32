"""Planners for binary layers. `kernels.binary` describes the packed format."""
