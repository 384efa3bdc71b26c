"""The `language` kind, and the test for pages that are plainly not English."""
