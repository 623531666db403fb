"""Checkpoints, tokenizers, sampling and back ends. Nothing here knows Trio or HTTP."""
