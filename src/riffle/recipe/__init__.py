"""Read, check and run a recipe."""
