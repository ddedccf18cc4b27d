"""What goes into an output beside its weights: the files that the model needs, and its card."""
