"""Compares two programs that call models.

Both are run and watched (`run`), and their calls are paired (`pairing`). If the results differ, the
candidate runs again with the reference's inputs and outputs substituted at every call: a guided run
(`guide`). Whatever still differs then is not inherited from an earlier call. It is a fault in an
input (`inputs`), a model (`models`) or the code after the last call (`ending`).

Throughout, `ours` is the reference's and `theirs` is the candidate's.
"""
