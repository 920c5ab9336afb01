"""The scripts that `visuomotor launch` fills in, and the container file."""
