"""Runs a block on text, and gathers what the calibrated method needs. It imports torch."""
