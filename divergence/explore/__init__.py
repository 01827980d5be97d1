"""Looks for an input on which two sides differ, although they agree on the user's own.

Start at `explorer.py`. A recipe says how a made-up input differs from the user's example: `plan.py`
and `branches.py` propose recipes, `making.py` builds the input, `trials.py` runs it, and
`examiner.py` diagnoses one on which the sides differ.
"""
