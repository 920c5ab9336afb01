"""Presets of UniVLA's latent action model."""
