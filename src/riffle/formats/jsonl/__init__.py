"""JSON lines, and other layouts of JSON, which are read as such lines."""
