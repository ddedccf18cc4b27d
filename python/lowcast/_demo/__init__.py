"""What `lowcast demo` shows."""
