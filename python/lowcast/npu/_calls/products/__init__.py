"""The arithmetic of the dense and grouped products, and the rules of each of their modes."""
