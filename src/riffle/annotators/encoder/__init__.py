"""Transformer classifiers. Only `network`, `attention`, `others` and `runner` import torch."""
