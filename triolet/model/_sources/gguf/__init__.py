"""Reads GGUF, the format of llama.cpp, in which one file has a model's tensors and its settings."""
