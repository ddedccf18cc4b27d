"""The NumPy interface: QuantizedTensor, Calibrator, and a file for each operator."""
