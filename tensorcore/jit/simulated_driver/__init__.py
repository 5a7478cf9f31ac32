"""A simulated GPU underneath Numba's own host API.

Numba's dispatchers, ufuncs, reductions and argument handling run unchanged. `routing` sends their calls for a context,
the driver or a launch to this package while the calling thread is in a simulation, and to the real driver otherwise.
"""
