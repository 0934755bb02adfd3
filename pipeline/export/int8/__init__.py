"""Static int8 quantization of the convolutions of an fp32 ONNX graph."""
