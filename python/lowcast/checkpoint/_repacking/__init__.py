"""Decides what a conversion keeps of a source that is quantized already."""
