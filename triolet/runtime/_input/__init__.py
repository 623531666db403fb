"""What a caller sends: options, messages and constraints, each checked once."""
