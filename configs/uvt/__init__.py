"""UVT: its VAE, and policies."""
