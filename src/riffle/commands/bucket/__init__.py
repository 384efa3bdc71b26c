"""`riffle bucket`: sort annotated documents into five quality categories."""
