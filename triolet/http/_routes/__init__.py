"""The routes, in one module for each group of them."""
