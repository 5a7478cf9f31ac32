"""The epilogue: one expression, and each architecture's loads and stores for it."""
