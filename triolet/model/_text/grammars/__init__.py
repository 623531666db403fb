"""Constraints as grammars, which llguidance turns into masks on the vocabulary."""
