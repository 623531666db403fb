"""Turns logits in main memory into tokens and log-probabilities."""
