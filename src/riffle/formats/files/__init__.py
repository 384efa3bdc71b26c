"""Find the files of an input, tell their formats, and split them into pieces."""
