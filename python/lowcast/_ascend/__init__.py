"""What the stand-in device, the ONNX nodes and the export from PyTorch all know of Ascend."""
