"""Images: from the parts of a message, to positions of a prompt, to embeddings in a step."""
