"""Speculation with a small model, which guesses tokens for the served one to check."""
