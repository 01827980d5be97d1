"""Finds the nodes at fault in each stage, and gives the verdict.

Takes a `Plan` of stages. Gives a `StageResult` for each. Between two backends it replays nodes and
bisects fusions and passes; between two programs it has the mapper align them. Start at `driver.py`;
`verdict.py` is the one place that turns evidence into a verdict.
"""
