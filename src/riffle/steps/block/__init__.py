"""Drop the pages of listed domains."""
