"""Watches a forward pass for the places where Python looks at a size or a value."""
