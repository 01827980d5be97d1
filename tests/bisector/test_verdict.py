"""The verdict, as a table of evidence."""

from itertools import product

import pytest

from divergence.bisector.verdict import SampleEvidence, decide, of_sample, of_stage
from divergence.search.stage_result import Account

UNEXPLAINED, AGREES, ROUNDING, INHERITED, FAULT = Account
SEVERITY = ["match", "inconclusive", "diverged"]


def searched(*stages, allows_rounding=True, has_same_inputs=True):
    return SampleEvidence(
        allows_rounding=allows_rounding, has_same_inputs=has_same_inputs, stages=stages
    )


ACCEPTED, UNKNOWN = SampleEvidence(is_accepted=True), SampleEvidence()
ROUNDED, FAULTY = searched(ROUNDING), searched(FAULT)


@pytest.mark.parametrize(
    ("sample", "verdict"),
    [
        (UNKNOWN, "inconclusive"),
        (ACCEPTED, "match"),
        (searched(), "inconclusive"),  # it differs, and was never searched
        (searched(ROUNDING), "match"),
        (searched(AGREES, ROUNDING), "match"),
        (searched(AGREES, AGREES), "match"),  # each step is within rounding, and they add up
        (searched(ROUNDING, UNEXPLAINED), "inconclusive"),
        (searched(ROUNDING, INHERITED), "inconclusive"),  # from a fault that no stage has shown
        (searched(ROUNDING, allows_rounding=False), "inconclusive"),
        (searched(FAULT), "diverged"),
        (searched(UNEXPLAINED, FAULT), "diverged"),
        (searched(FAULT, INHERITED, allows_rounding=False), "diverged"),
        (searched(FAULT, has_same_inputs=False), "inconclusive"),
        (searched(ROUNDING, has_same_inputs=False), "inconclusive"),
        (SampleEvidence(was_fed_otherwise=True), "diverged"),
    ],
)
def test_one_sample(sample, verdict):
    assert of_sample(sample) == decide([sample], is_complete=True) == verdict


@pytest.mark.parametrize(
    ("samples", "is_complete", "meets_target", "verdict"),
    [
        ([], True, None, "inconclusive"),
        ([ACCEPTED, ROUNDED], True, None, "match"),
        ([ACCEPTED, ROUNDED], False, None, "inconclusive"),
        ([ROUNDED, searched()], True, None, "inconclusive"),
        ([ROUNDED, FAULTY], True, None, "diverged"),
        ([UNKNOWN, FAULTY], False, None, "diverged"),
        ([ACCEPTED, UNKNOWN], True, True, "match"),  # a target is for the mean
        ([ACCEPTED, UNKNOWN], False, True, "inconclusive"),
        ([ACCEPTED, ACCEPTED], True, False, "inconclusive"),
        ([ACCEPTED, FAULTY], True, False, "diverged"),
    ],
)
def test_several_samples(samples, is_complete, meets_target, verdict):
    for order in (samples, samples[::-1]):
        assert decide(order, is_complete=is_complete, meets_target=meets_target) == verdict


def test_no_further_sample_improves_the_verdict():
    stages = [(), *product(Account)]
    every = [SampleEvidence(*fields) for fields in product(*[(False, True)] * 4, stages)]
    for first, second in product(every, repeat=2):
        before = decide([first], is_complete=True)
        after = decide([first, second], is_complete=True)
        assert SEVERITY.index(after) >= SEVERITY.index(before)


def test_stages():
    assert {account: of_stage(account) for account in Account} == {
        UNEXPLAINED: "inconclusive",
        AGREES: "match",
        ROUNDING: "match",
        INHERITED: "match",
        FAULT: "diverged",
    }
