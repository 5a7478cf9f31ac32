"""The multistage GEMM for Turing, Ampere and later: WMMA or `mma.sync`, with `cp.async` where it exists."""
