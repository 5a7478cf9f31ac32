"""Matrix multiplication: `matmul`, `linear` and their implementations."""
