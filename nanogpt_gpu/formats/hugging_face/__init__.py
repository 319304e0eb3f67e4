"""Checkpoints of the transformers library, in and out. Only safetensors and JSON are read: no pickle and no code."""
