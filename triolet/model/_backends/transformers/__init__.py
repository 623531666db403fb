"""The ``transformers`` back end, which runs that library's own model code with our attention."""
