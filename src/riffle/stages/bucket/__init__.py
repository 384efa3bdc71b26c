"""Sort annotated documents into five quality categories."""
