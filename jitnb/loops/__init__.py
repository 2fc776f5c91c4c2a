"""A pure ATen graph in; fused kernels in a loop IR, and a memory plan, out."""
