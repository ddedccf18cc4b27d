"""The steps of ``quantize_model``."""
