"""The discrete tokenizers that TERRA is compared with. Each encodes a pair of frames."""
