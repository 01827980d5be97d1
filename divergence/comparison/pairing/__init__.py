"""Which inputs and outputs of two sides belong together, and which of their elements count.

`binder.py` pairs the inputs, once for all samples, and `proof.py` settles any doubt about that.
"""
