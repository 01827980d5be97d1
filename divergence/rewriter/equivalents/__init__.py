"""Other ways to write a node, which compute the same thing with other kernels.

Each is only a proposal. `causes/runtime/device_patch.py` runs it on both sides before it is used.
"""
