"""The layouts of quantized checkpoints, a file for each."""
