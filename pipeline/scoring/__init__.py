"""Batch inference with an exported ONNX model: one score row per image, without torch."""
