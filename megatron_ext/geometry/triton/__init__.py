"""Implement `Passes` as Triton kernels. Exported models do not carry this package."""
