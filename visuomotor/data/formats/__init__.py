"""The ways in which episodes are stored. Each format opens as a `Dataset`."""
