"""Runs the user's two sides end to end, and plans the stages between them.

Takes two sides and the samples. Gives a `SampleRun` for each sample, with the outputs that the user
would see, and a `Plan`: pairs of variants that differ in one thing each. Start at `screen.py`.
"""
