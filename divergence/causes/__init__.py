"""Finds out why each suspect differs, and checks its remedies.

Takes the ranked `StageResult`s. Gives a `Diagnosis` for each finding (`registry.py`), and a `Fix`
where a remedy works on the whole model (`verify_fixes.py`). `cause.py` says what a cause is, and
`runner.py` tries the edits that it proposes. The causes are in the folders, by what is at fault.
"""
