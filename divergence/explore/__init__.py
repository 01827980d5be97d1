"""Looks for an input on which two sides differ, although they agree on the user's own.

`explorer.py` leads. A recipe says how a made-up input differs from the user's example: `plan.py`
and `branches.py` propose recipes, `making.py` follows one, `trials.py` runs the result, and
`examiner.py` diagnoses one on which the sides differ.
"""
