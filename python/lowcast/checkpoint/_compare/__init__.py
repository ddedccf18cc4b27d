"""Measures what each format and scheme would cost a model's weights."""
