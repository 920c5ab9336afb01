"""Layers that every model shares. They need only JAX and Flax."""
