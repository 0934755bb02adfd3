"""Export of a trained network to a verified ONNX model file."""
