"""Makes a tokenizer, and the settings that go with it, from the metadata of a GGUF file."""
