"""Encoders, on the model code of ``transformers``. Importing any of these imports PyTorch."""
