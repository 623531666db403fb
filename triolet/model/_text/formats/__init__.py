"""How models mark up thoughts and calls: learnt from their templates, or else known by heart."""
