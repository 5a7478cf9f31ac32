"""The directory that a simulated process puts on its children's PYTHONPATH, so it holds nothing else."""
