"""jitnb beside eager PyTorch and torch.compile. Run with `make bench`."""
