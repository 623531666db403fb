"""Sockets, and all the code that touches private parts of Hypercorn, h11 or quart-trio."""
