"""A program whose session is on CUDA, where TF32 moves every product."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
from applications import eager, only_suspect, session_of
from torch import nn

import divergence as dv

pytestmark = pytest.mark.cuda


def test_tf32_is_no_fault_of_a_program():
    module = nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))).eval()
    x = torch.randn(64, 256).numpy() * 100
    model = session_of(module, torch.from_numpy(x))._model_bytes
    session = ort.InferenceSession(model, providers=["CUDAExecutionProvider"])

    def reference(x):
        return eager(module, x)

    def deployed(x):
        return session.run(None, {"x": x})[0]

    report = dv.find_first_divergence(reference, deployed, x)
    assert (report.verdict, report.suspects, report.calls[0].agrees) == ("match", (), True)
    assert only_suspect(reference, lambda x: deployed(x / 255), x).cause == "preprocessing"
    assert only_suspect(reference, lambda x: np.flip(deployed(x), 1), x).cause == "postprocessing"
