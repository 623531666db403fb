"""The networks that encode a tile, on the model code of transformers. A family has one file."""
