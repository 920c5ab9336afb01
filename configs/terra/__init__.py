"""Presets of the TERRA tokenizer."""
