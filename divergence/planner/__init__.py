"""Chooses which nodes of a quantised or 16-bit model to keep in float, to meet a target.

`choice.py` is the search, `trials.py` scores one mixture of the float and the narrow model, and
`segments.py` makes that cheap. `plan.py` runs it all.
"""
