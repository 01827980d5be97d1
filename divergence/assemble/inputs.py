"""The report where the two sides were fed different things, and no node is to blame."""

from dataclasses import dataclass, replace
from pathlib import Path

from divergence.bisector.recording.preprocessing import OBSTACLE, Mismatch
from divergence.errors import DivergenceError
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, family
from divergence.numerics.picture import picture
from divergence.report.data import Step, Suspect, Values
from divergence.report.report import Report


@dataclass(frozen=True)
class _Handle:
    mismatch: Mismatch

    def values(self) -> Values:
        return Values({}, self.mismatch.ours, self.mismatch.theirs)

    def save_reproducer(self, folder: Path) -> Path:
        raise DivergenceError("No node is at fault, so there is nothing to cut out. Use values().")


def with_mismatch(report: Report, found: Mismatch) -> Report:
    seen = compare(found.ours, found.theirs)
    observation = (
        f"The recorded input is not the one that you gave: {seen.describe()}."
        if found.is_recorded
        else "This input was not recorded, so the usual slips were tried on yours."
    )
    suspect = Suspect(
        node=None,
        op_type=f"input {found.name!r}",
        path=(),
        nodes=(),
        module=None,
        source=None,
        stage="inputs",
        cause="preprocessing",
        explanation=_explanation(found),
        error=seen.error,
        impact=1.0,
        estimated=not found.is_whole,
        observation=observation,
        picture=picture(found.ours, found.theirs),
        _live=_Handle(found),
    )
    worst = max(output.error for output in report.outputs.values())
    step = Step("inputs", report.verdict, report.reference, report.candidate, worst)
    notes = tuple(note for note in report.notes if note != OBSTACLE)
    return replace(report, first=suspect, suspects=(suspect,), steps=(step,), notes=notes)


def _explanation(found: Mismatch) -> str:
    slips, error = "; and ".join(found.slips), found.after.error
    advice = _what_to_check(found.ours)
    if not slips:
        how = f"No usual slip explains it. {advice}"
    elif found.share < 1:
        how = (
            f"{found.share:.0%} of that difference (in rms) is as if, in the recorded run, "
            f"{slips}. No usual slip explains the rest. {advice}"
        )
    else:
        how = f"In the recorded run, {slips}."
    if found.is_whole:
        return f"{how} Fed that run's input, the model gives its outputs, to {error:.0e}."
    return (
        f"{how} Even fed that run's input, the model's outputs are off by {error:.1e}: to search "
        "for that too, compare without inputs."
    )


def _what_to_check(value: Array) -> str:
    """Return advice that suits the kind of input."""
    if _is_image(value):
        return "Check how it is decoded, resized and cropped."
    if family(value.dtype) != "float":
        return "Check how these ids, positions or flags are made and padded."
    return "Check how it is computed and scaled."


def _is_image(value: Array) -> bool:
    """Tell whether an input may be pixels. Three axes with no colour are likelier a sequence."""
    holds_pixels = family(value.dtype) == "float" or value.dtype.name == "uint8"
    has_colours = value.ndim == 3 and 3 in (value.shape[0], value.shape[-1])
    return holds_pixels and (value.ndim == 4 or has_colours)
