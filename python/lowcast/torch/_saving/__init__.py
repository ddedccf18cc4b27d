"""Saves a transformers model that holds quantized layers as a compressed-tensors checkpoint."""
