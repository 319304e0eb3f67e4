"""Checking kernels and gradients against float64 NumPy."""
