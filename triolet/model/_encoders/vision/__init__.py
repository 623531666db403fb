"""How a model sees: image files, their preprocessing, and the towers that encode them."""
