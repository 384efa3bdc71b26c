"""A function's cache key: everything that it reaches, as named parts."""
