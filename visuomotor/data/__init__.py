"""From files on disk to episodes, columns and batches."""
