"""Reads tensors from safetensors files, as ``transformers`` saves them."""
