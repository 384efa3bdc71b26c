"""Atomic publishing, claims, checksums and the cache folder. Nothing here takes a file lock."""
