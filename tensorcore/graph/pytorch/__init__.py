"""Everything that needs PyTorch: the `torch.export` importer and the `torch.compile` backend."""
