"""Compares a batch with its rows run one at a time, and finds the op that mixes rows."""
