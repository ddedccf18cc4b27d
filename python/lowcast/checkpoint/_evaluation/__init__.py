"""Measures quantized models against their source, on text."""
