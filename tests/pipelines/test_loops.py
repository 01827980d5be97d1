"""Programs that call a model many times: what goes from one call to the next."""

import copy

import numpy as np
import pytest
import torch
from applications import (
    PROMPT,
    decoder,
    generator,
    only_suspect,
    session_of,
    step_with_binding,
    step_with_module,
    step_with_ort_values,
    step_with_run,
)
from torch import nn

import divergence as dv

WAYS = {"run": step_with_run, "values": step_with_ort_values, "binding": step_with_binding}


def reference(*args, **options):
    return generator(step_with_module(decoder()[0]), *args, **options)


def deployed(*args, way="run", slope=0.1, **options):
    module, session = decoder(slope)
    return generator(
        WAYS[way](session) if way in WAYS else step_with_module(module), *args, **options
    )


def second_best_at(step):
    return lambda scores, at: np.argsort(scores, -1)[:, -1 - (at == step)]


def places(report):
    print(report)
    return sorted((each.call, each.stage, each.op_type) for each in report.suspects)


@pytest.mark.parametrize("way", [*WAYS, "module"])
@pytest.mark.parametrize("ours, theirs", [((), ()), (["recompute"], ()), ((), ["recompute"])])
def test_healthy(way, ours, theirs):
    report = dv.find_first_divergence(reference(ours), deployed(theirs, way=way), PROMPT)
    assert (report.verdict, report.suspects, report.caveats) == ("match", (), ())
    assert [each.agrees for each in report.calls] == [True] * 6
    assert "0-5" in str(report)


@pytest.mark.parametrize("way", [*WAYS, "module"])
@pytest.mark.parametrize(
    "mistake, name, words",
    [
        ("positions", "position_ids", "positions start again"),
        ("cache", "past_key_values", "cache is not carried"),
    ],
)
def test_what_is_not_handed_over(way, mistake, name, words):
    found = only_suspect(reference(), deployed([mistake], way=way), PROMPT)
    assert (found.stage, found.cause, found.call, found.node) == (
        "between-calls",
        "handover",
        1,
        None,
    )
    assert name in found.op_type and words in found.explanation
    assert "result agrees" in found.explanation and found.source.file.endswith("applications.py")


def test_mask_that_does_not_grow_explains_the_runtime_s_error():
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        deployed(["mask"])(PROMPT)
    found = only_suspect(reference(), deployed(["mask"]), PROMPT)
    assert (found.call, found.op_type) == (1, "input 'attention_mask'")
    assert "mask does not grow" in found.explanation


@pytest.mark.parametrize("ours, theirs", [((), ()), (["recompute"], ()), ((), ["recompute"])])
@pytest.mark.parametrize("way", ["run", "binding"])
def test_choice_that_is_not_the_top_one(way, ours, theirs):
    seen = []

    def noting(scores, at):
        seen.append(scores[0])
        return scores.argmax(-1)

    reference(choose=noting)(PROMPT)
    second, best = np.argsort(seen[2])[-2:]
    candidate = deployed(theirs, way=way, choose=second_best_at(2))
    found = only_suspect(reference(ours), candidate, PROMPT)
    assert (found.cause, found.call, found.op_type) == ("handover", 3, "input 'input_ids'")
    assert "At step 2" in found.explanation and "not the top one" in found.explanation
    assert f"token {best} and the candidate {second}" in found.explanation
    assert f"{seen[2][best] - seen[2][second]:.5g}"[:4] in found.explanation


def test_last_choice_is_in_the_result():
    found = only_suspect(reference(), deployed(choose=second_best_at(5)), PROMPT)
    assert (found.stage, found.cause) == ("outputs", "postprocessing")
    assert "At step 5" in found.explanation


def twins(gap):
    """Return programs in which token 0 scores as the first choice does, and `gap` more in ONNX."""
    module, first = copy.deepcopy(decoder()[0]), int(reference()(PROMPT)[0, PROMPT.shape[1]])
    with torch.no_grad():
        module.head.weight[0] = module.head.weight[first]
        module.head.bias[0] = module.head.bias[first] - gap
        other = copy.deepcopy(module)
        other.head.bias[0] += 2 * gap
    return step_with_module(module), step_with_module(other)


def test_tie_that_rounding_tips():
    found = only_suspect(*map(generator, twins(2e-6)), PROMPT)
    assert (found.stage, found.cause, found.call) == ("between-calls", "tie", 1)
    assert "a tie" in found.explanation


def test_exact_tie_that_the_programs_break_differently():
    def last_best(scores, at):
        return scores.shape[1] - 1 - scores.round(4)[:, ::-1].argmax(-1)

    step, _ = twins(0)
    first_best = generator(step, choose=lambda scores, at: scores.round(4).argmax(-1))
    assert only_suspect(first_best, generator(step, choose=last_best), PROMPT).cause == "tie"


def test_other_length():
    for steps in (4, 8):
        found = only_suspect(reference(), deployed(steps=steps), PROMPT)
        assert found.stage == "outputs" and f"makes {steps} calls" in found.explanation


@pytest.mark.parametrize("theirs", [(), ["recompute"]])
def test_prompt_without_its_first_token_is_one_fault(theirs):
    found = only_suspect(reference(), lambda ids: deployed(theirs)(ids[:, 1:]), PROMPT)
    assert (found.stage, found.op_type) == ("inputs", "input 'input_ids'")
    assert "missing [1] at the start" in found.explanation


@pytest.mark.parametrize("way", [*WAYS, "module"])
def test_three_faults_are_three_suspects(way):
    candidate = deployed(["positions"], way=way, slope=0.9, choose=second_best_at(2))
    report = dv.find_first_divergence(reference(), candidate, PROMPT)
    model, *rest = places(report)
    assert model[0] == 0 and "leaky" in model[2].lower() and report.first.call == 0
    assert rest == [
        (1, "between-calls", "input 'position_ids'"),
        (3, "between-calls", "input 'input_ids'"),
    ]


def test_session_as_the_reference():
    found = only_suspect(deployed(), reference(["positions"]), PROMPT)
    assert (found.call, found.op_type) == (1, "input 'position_ids'")


def test_second_file_for_the_later_steps():
    first, later = decoder()[1], decoder(0.9)[1]

    def step(feeds):
        return (first if feeds["input_ids"].shape[1] > 1 else later).run(None, feeds)

    report = dv.find_first_divergence(reference(), generator(step), PROMPT)
    assert places(report) == [(1, "export", "LeakyRelu")]
    assert [each.agrees for each in report.calls] == [True] + [False] * 5


@pytest.mark.parametrize("at", [0, 1])
def test_sampling_is_called_that(at):
    def sample(scores, step):
        return np.random.randint(0, scores.shape[1], len(scores))

    np.random.seed(0)
    options = [{"choose": sample} if side == at else {} for side in (0, 1)]
    found = only_suspect(reference(**options[0]), deployed(**options[1]), PROMPT)
    assert found.cause == "nondeterministic" and "differs from itself" in found.explanation
    assert found.explanation.startswith(["The reference", "The candidate"][at])
    assert np.random.randint(1 << 30) == np.random.RandomState(0).randint(1 << 30)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(12, 4)

    def forward(self, x, h):
        h = self.mix(torch.cat([x, h], 1)).tanh()
        return h.sum(1, keepdim=True) + x, h


class Streaming(nn.Module):
    """Keeps the state itself, which its export cannot."""

    def __init__(self, cell):
        super().__init__()
        self.cell, self.h = cell, None

    def forward(self, x):
        y, self.h = self.cell(x, self.h)
        return y


@pytest.mark.parametrize("is_hidden", [False, True])
def test_state_of_a_stream(is_hidden):
    cell, chunks = Cell().eval(), np.random.default_rng(0).random((5, 1, 8), np.float32)
    session = session_of(cell, (torch.rand(1, 8), torch.rand(1, 4)), ["x", "h"], ["y", "h_next"])
    streaming = Streaming(cell).eval()

    @torch.no_grad()
    def with_torch(chunks):
        h = streaming.h = torch.zeros(1, 4)
        results = []
        for x in torch.from_numpy(chunks):
            y, h = (streaming(x), None) if is_hidden else cell(x, h)
            results.append(y)
        return torch.cat(results)

    def with_onnx(chunks, carries=True):
        h, results = np.zeros((1, 4), np.float32), []
        for x in chunks:
            y, after = session.run(None, {"x": x, "h": h})
            results.append(y)
            h = after if carries else h
        return np.concatenate(results)

    assert dv.find_first_divergence(with_torch, with_onnx, chunks).verdict == "match"
    found = only_suspect(with_torch, lambda chunks: with_onnx(chunks, False), chunks)
    assert (found.cause, found.call, found.op_type) == ("handover", 1, "input 'h'")
    assert "state is not carried" in found.explanation


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(2, 8, 2, batch_first=True), nn.Linear(8, 2)

    def forward(self, x, state=None):
        hidden, state = self.lstm(x, state)
        return self.head(hidden[:, -1]), state


HISTORIES = np.random.default_rng(0).normal(size=(2, 1, 3, 2)).astype(np.float32)


def forecasters(first_state=None, keeps_state=False):
    module, zeros = Forecaster().eval(), np.zeros((2, 2, 1, 8), np.float32)
    args = torch.rand(1, 3, 2), tuple(torch.from_numpy(zeros))
    session = session_of(module, args, ["x", "h0", "c0"], ["y", "hn", "cn"], {"x": {1: "time"}})
    kept = [zeros if first_state is None else zeros + first_state]

    @torch.no_grad()
    def with_torch(x):
        x, state, results = torch.from_numpy(x), None, []
        for _ in range(12):
            y, state = module(x, state)
            x = y[:, None]
            results.append(y)
        return torch.cat(results)

    def with_onnx(x):
        state, results = kept[0], []
        for _ in range(12):
            y, *state = session.run(None, {"x": x, "h0": state[0], "c0": state[1]})
            x = y[:, None]
            results.append(y)
        if keeps_state:
            kept[0] = state
        return np.concatenate(results)

    return with_torch, with_onnx


def test_state_that_does_not_start_from_zero_where_the_reference_passes_none():
    dv.assert_consistent(*forecasters(), HISTORIES[0])
    found = only_suspect(*forecasters(first_state=0.5), HISTORIES[0])
    assert (found.stage, found.call, found.op_type) == ("inputs", 0, "input 'h0'")
    assert "starts from a state that is not zero" in found.explanation


def test_other_input_is_not_taken_for_a_state_that_is_not_zero():
    with_torch, with_onnx = forecasters()
    found = only_suspect(with_torch, lambda x: with_onnx(x[..., ::-1].copy()), HISTORIES[0])
    assert found.op_type == "input 'x'" and "reversed along axis 2" in found.explanation


def test_state_that_one_request_leaves_for_the_next():
    found = only_suspect(*forecasters(keeps_state=True), None, samples=list(HISTORIES))
    assert (found.stage, found.call, found.op_type) == ("inputs", 0, "input 'h0'")
    report = dv.find_first_divergence(*forecasters(keeps_state=True), HISTORIES[0], thorough=True)
    assert (report.verdict, report.first.cause) == ("match", "nondeterministic")
    assert report.first.op_type == "input 'h0'" and "Only the outputs" not in str(report)
