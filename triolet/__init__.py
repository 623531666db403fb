"""A language-model streaming runtime on Trio, where leaving frees everything."""
