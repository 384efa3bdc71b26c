"""Megatron's and datatrove's token files."""
