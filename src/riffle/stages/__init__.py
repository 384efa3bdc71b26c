"""One module or package for each stage. Each describes its units, and the engine runs them."""
