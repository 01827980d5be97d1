"""Intercepts the model calls that the user's code makes, and undoes its patches afterwards."""
