"""The verdict: a pure function of every sample's evidence. Nothing else gives one.

It starts as inconclusive. "diverged" needs a located fault, and "match" needs every sample to have
been run, and to be accepted or measured to differ only by rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from divergence.report.data import Verdict
from divergence.search.stage_result import Account

_HARMLESS = (Account.AGREES, Account.ROUNDING)


@dataclass(frozen=True)
class SampleEvidence:
    """What is known of one sample. By default, nothing."""

    is_accepted: bool = False  # within the user's tolerance or target, or else one op's rounding
    allows_rounding: bool = False  # the user set no limit of their own, which rounding could pass
    has_same_inputs: bool = False  # the pairing of the inputs is proved
    was_fed_otherwise: bool = False  # a recording had other inputs, or other postprocessing
    stages: tuple[Account, ...] = ()  # empty unless it was searched


def decide(
    samples: Sequence[SampleEvidence], *, is_complete: bool, meets_target: bool | None = None
) -> Verdict:
    """Return the verdict on two sides.

    Args:
        samples: The evidence of each sample that was run.
        is_complete: Whether those are all that the user gave.
        meets_target: Whether their mean score is within the user's target, if there is one.
    """
    if meets_target:
        return "match" if is_complete else "inconclusive"
    verdicts = {of_sample(sample) for sample in samples}
    if "diverged" in verdicts:
        return "diverged"
    if verdicts == {"match"} and is_complete and meets_target is None:
        return "match"
    return "inconclusive"


def of_sample(sample: SampleEvidence) -> Verdict:
    if sample.is_accepted:
        return "match"
    if sample.was_fed_otherwise:
        return "diverged"
    if not sample.has_same_inputs:
        return "inconclusive"
    if Account.FAULT in sample.stages:
        return "diverged"
    if sample.allows_rounding and is_only_rounding(sample.stages):
        return "match"
    return "inconclusive"


def of_stage(account: Account) -> Verdict:
    if account is Account.FAULT:
        return "diverged"
    if account in (*_HARMLESS, Account.INHERITED):
        return "match"
    return "inconclusive"


def is_only_rounding(stages: Sequence[Account]) -> bool:
    """Tell whether there are stages, and each agrees or was measured to differ by rounding."""
    return bool(stages) and all(account in _HARMLESS for account in stages)
