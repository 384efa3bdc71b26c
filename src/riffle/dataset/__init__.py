"""Datasets that compute rows when they are asked for, and keep them in a cache that all ranks share."""
