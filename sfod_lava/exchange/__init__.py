"""Conversion to and from NIR, and ONNX export for viewing a network in Netron."""
