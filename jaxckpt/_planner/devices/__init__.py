"""Compiling for a target, attached or not."""
