"""Plain text: a file, or each of its lines, as a document."""
