"""Work for encoders: its batches, its turns on the model's thread, and its requests."""
