"""Says what was done differently to a value before, between or after a model's calls.

Everything here works on two arrays: `ours`, the reference's, and `theirs`, the candidate's. A
difference is named only if repeating it on one array gives the other.
"""
