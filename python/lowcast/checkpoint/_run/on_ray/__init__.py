"""Runs a command's work on a Ray cluster. docs/internals/cluster.md has the design."""
