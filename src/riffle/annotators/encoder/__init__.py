"""Transformer classifiers. torch is imported only by `runner` and what that runs."""
