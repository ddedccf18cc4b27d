"""Files that lowcast reads and writes: safetensors, model folders, the hub and scales."""
