"""The PyTorch side. Nothing outside this folder imports torch.

Takes a module and a sample. Gives its outputs (`module.py`) or its forward pass as a `Program`
(`tracing/trace.py`), and leaves both as they were.
"""
