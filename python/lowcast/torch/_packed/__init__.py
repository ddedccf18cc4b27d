"""Modules whose weights stay packed.

Pickles name these classes by their modules, so the files keep their places.
"""
