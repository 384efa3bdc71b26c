"""Drop pages by the rules of Gopher, C4 and FineWeb. Kernels measure each page, and `rules` says what is too much."""
