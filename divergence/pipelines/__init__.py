"""Compares two programs that call models.

Both are run and watched (`run`), and their calls are paired (`pairing`). If the results differ,
the candidate runs again and is put right at every call (`guide`). Whatever still differs then is
its own doing: an input (`inputs`), a model (`models`) or the result (`ending`).
"""
