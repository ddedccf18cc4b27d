"""Carries a plan out, and takes it up again after an interruption."""
