"""Presets of the LAPA-style tokenizer."""
