"""What a model is, in terms that every back end shares. Nothing here computes or reads a file."""
