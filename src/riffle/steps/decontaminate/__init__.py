"""Drop the pages that hold an item of a benchmark."""
