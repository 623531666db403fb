"""The ``torch`` back end, which is the readable reference and runs on any device."""
