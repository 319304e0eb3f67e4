"""Adapters, buffers, WGSL programs, launches and their replay. Only this package imports WebGPU."""
