"""A package for each format. `files.pieces.split` cuts any file, and `reader.PieceReader` reads a piece."""
