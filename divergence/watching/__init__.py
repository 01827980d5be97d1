"""Sees the model calls that somebody else's code makes, and leaves nothing behind."""
