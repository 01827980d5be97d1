"""Exports whose inputs and outputs have another form than the module's, and names of their own."""

from functools import cache

import numpy as np
import pytest
import torch
from applications import PROMPT, WIDTH, Decoder, eager, only_suspect, session_of
from torch import nn

import divergence as dv


class Speller(nn.Module):
    """Takes None for its memory at first."""

    def __init__(self, slope):
        super().__init__()
        torch.manual_seed(1)
        self.decoder = Decoder()
        self.decoder.slope.negative_slope = slope

    def forward(self, letters, at, memory):
        memory = memory or [torch.zeros(1, 1, 0, WIDTH)] * 2
        mask = torch.ones(1, memory[0].shape[2] + letters.shape[1])
        result = self.decoder(letters, mask, at, [memory])
        return result["logits"], result["past_key_values"][0]


class LastPosition(nn.Module):
    def __init__(self, speller):
        super().__init__()
        self.speller = speller

    def forward(self, letters, at, a, b):
        scores, memory = self.speller(letters, at, (a, b))
        return scores[:, -1], *memory


@torch.no_grad()
def spell(ids):
    module, new, memory, done = Speller(0.1).eval(), ids[0].tolist(), None, []
    for _ in range(5):
        at = torch.arange(len(new))[None] + (memory[0].shape[2] if memory else 0)
        scores, memory = module(torch.tensor([new]), at, memory)
        new = [int(scores[0, -1].argmax())]
        done += new
    return done


@cache
def exported(slope):
    args = torch.ones(1, 3).long(), torch.arange(3)[None], *torch.rand(2, 1, 1, 2, WIDTH)
    axes = {"tok": {1: "new"}, "where": {1: "new"}, "a": {2: "old"}, "b": {2: "old"}}
    return session_of(LastPosition(Speller(slope)).eval(), args, axes, ["s", "a2", "b2"], axes)


def deployed(slope=0.1, hand_over=lambda memory: memory, one_by_one=False, late=0):
    session = exported(slope)

    def program(ids):
        waiting, done = ids[0].tolist(), []
        memory, position = [np.zeros((1, 1, 0, WIDTH), np.float32)] * 2, 0
        while len(done) < 5:
            new, waiting = (waiting[:1], waiting[1:]) if one_by_one else (waiting, [])
            at = np.arange(len(new))[None] + position + late * bool(done)
            feeds = {"tok": np.int64([new]), "where": at, "a": memory[0], "b": memory[1]}
            scores, *memory = session.run(None, feeds)
            memory, position = hand_over(memory), position + len(new)
            if not waiting:
                waiting = [int(scores[0].argmax())]
                done += waiting
        return done

    return program


def test_last_position_alone_is_no_fault_and_hides_none():
    report = dv.assert_consistent(spell, deployed(), PROMPT)
    assert (len(report.calls), report.caveats) == (5, ())
    found = only_suspect(spell, deployed(slope=3), PROMPT)
    assert (found.op_type, found.module, found.call) == ("LeakyRelu", "decoder.slope", 0)
    assert found.fix.is_patch


@pytest.mark.parametrize(
    "words, hand_over",
    [
        ("swaps it with 'b'", lambda memory: memory[::-1]),
        ("only the last 2 of its 5", lambda memory: [each[:, :, -2:].copy() for each in memory]),
    ],
)
def test_memory_that_is_handed_over_wrongly(words, hand_over):
    found = only_suspect(spell, deployed(hand_over=hand_over), PROMPT)
    assert (found.cause, found.call) == ("handover", 1) and words in found.explanation


def test_prompt_that_is_fed_token_by_token_is_not_called_truncated():
    assert dv.find_first_divergence(spell, deployed(one_by_one=True), PROMPT).verdict == "match"
    report = dv.find_first_divergence(spell, deployed(one_by_one=True, late=3), PROMPT)
    assert (report.verdict, report.calls) == ("inconclusive", ())
    assert "divide the input differently" in report.notes[0]


class Tagger(nn.Module):
    def __init__(self, slope):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.act, self.head = nn.Embedding(40, 8), nn.LeakyReLU(slope), nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        x = self.tokens(input_ids)
        return self.head(self.act(x + (x * attention_mask[..., None]).sum(1, keepdim=True)))


@pytest.mark.parametrize("is_fixed", [True, False])
def test_padding_to_a_fixed_length_is_no_fault(is_fixed):
    module, names = Tagger(0.1).eval(), ["input_ids", "attention_mask"]
    axes = None if is_fixed else {name: {1: "length"} for name in names}

    def reference(ids):
        return module(torch.from_numpy(ids), torch.ones(ids.shape).long())[0]

    def padded(slope=0.1, hides=True, factor=1):
        session = session_of(
            Tagger(slope).eval(), tuple(torch.ones(2, 1, 12).long()), names, axes=axes
        )

        def program(ids):
            long = np.pad(ids, [(0, 0), (0, 12 - ids.shape[1])])
            mask = (long > 0).astype(np.int64) if hides else np.ones_like(long)
            tags = session.run(None, {"input_ids": long, "attention_mask": mask})[0]
            return tags[0, : ids.shape[1]] * factor

        return program

    assert dv.assert_consistent(reference, padded(), PROMPT).calls[0].agrees
    assert only_suspect(reference, padded(slope=0.5), PROMPT).op_type == "LeakyRelu"
    found = only_suspect(reference, padded(hides=False), PROMPT)
    assert found.op_type == "input 'attention_mask'" and "hides 0 positions" in found.explanation
    report = dv.find_first_divergence(reference, padded(hides=False, factor=100), PROMPT)
    assert {each.stage for each in report.suspects} == {"inputs", "outputs"}


def test_missing_first_token_is_not_taken_for_other_chunks():
    found = only_suspect(spell, lambda ids: deployed()(ids[:, 1:]), PROMPT)
    assert found.op_type == "input 'tok'" and "missing [1] at the start" in found.explanation


def test_pooling_by_a_wrong_mask_is_not_a_second_fault_outright():
    module, names = Tagger(0.1).eval(), ["input_ids", "attention_mask"]
    session = session_of(module, tuple(torch.ones(2, 1, 8).long()), names)

    def pooled(vectors, mask):
        return (vectors * mask[..., None].astype(np.float32)).sum(1) / np.float32(mask.sum())

    def reference(ids):
        mask = (ids > 0).astype(np.int64)
        return pooled(eager(module, ids, mask), mask)

    def candidate(ids):
        mask = np.ones_like(ids)
        return pooled(session.run(None, {"input_ids": ids, "attention_mask": mask})[0], mask)

    report = dv.find_first_divergence(reference, candidate, np.pad(PROMPT, [(0, 0), (0, 3)]))
    assert report.first.op_type == "input 'attention_mask'"
    (second,) = (each for each in report.suspects if each.stage == "outputs")
    assert "padding included" in second.explanation and "the same fault" in second.explanation
