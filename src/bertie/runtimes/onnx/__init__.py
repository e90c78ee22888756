"""BERT on ONNX Runtime: graphs written straight from the weights, without torch."""
