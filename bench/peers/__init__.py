"""The workloads in PyTorch and JAX."""
