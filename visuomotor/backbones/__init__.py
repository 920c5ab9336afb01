"""Pretrained networks and the import of their weights."""
