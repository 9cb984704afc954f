"""Compute an edit and its gradient with Triton kernels. Exported models do not carry this package."""
