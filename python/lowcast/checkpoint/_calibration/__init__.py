"""Chooses a static int8 scale for each layer's input, by running a model on text."""
