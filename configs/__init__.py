"""Presets. The file terra/small.py is the preset `terra/small`."""
