"""Says what exploring found, or what it covered."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from divergence.dialect import either
from divergence.explore.branches import Branches
from divergence.explore.dimensions import Dimension
from divergence.explore.recipe import Recipe
from divergence.explore.shrinking import Failing
from divergence.explore.trials import Trial, Trials
from divergence.report.text import counted, listed

_PADDING = {
    "none": "no padding",
    "right": "padding on the right",
    "left": "padding on the left",
    "every row": "padding in every row",
}
_SHOWN = 6


def _changes(recipe: Recipe) -> str:
    return _joined([*_sizes(recipe), *_other_changes(recipe)])


def _sizes(recipe: Recipe) -> list[str]:
    return [f"{recipe.size_of(each)} along {each}" for each in recipe.resized]


def how_it_fails(failing: Failing, trials: Trials, users: int) -> str:
    """Say how an input that fails differs from the user's."""
    sizes = [_along(each, failing, trials) for each in failing.needs.resized]
    form = "{} ({})" if sizes[1:] else "{}; {}"
    parts = [form.format(wrong, right) if right else wrong for wrong, right in sizes]
    if others := _other_changes(failing.needs, _padding_that_fails(failing.needs, trials)):
        parts.insert(0, f"with {_joined(others)}")
    start = "Your sample agrees" if users == 1 else f"Your {users} samples agree"
    used = f", with {_joined(_sizes(failing.needs))}" if failing.needs.sizes else ""
    cut = f", cut to {_joined(_sizes(failing.control))}" if failing.control.sizes else ""
    return (
        f"{start}, but the results go wrong {_joined(parts)}. This report is for one such "
        f"input{used}{cut}: {either('report.inputs holds', '--save-inputs writes')} it."
    )


def why_it_is_harmless(recipe: Recipe, cause: str) -> str:
    return (
        f"The sides differ on a made-up input with {_changes(recipe)} (cause: {cause}). On such an "
        "input that does not show a fault, so it does not count."
    )


def why_it_went_unsearched(recipe: Recipe) -> str:
    return (
        f"The sides differed on a made-up input with {_changes(recipe)}, which did not run again."
    )


def what_only_the_candidate_refused(errors: Mapping[Recipe, str]) -> str:
    recipe, error = next(iter(errors.items()))
    return (
        f"Only the candidate raised on {counted(len(errors), 'made-up input')}, such as one with "
        f"{_changes(recipe)} ({error}). A module declares no sizes, so that does not count."
    )


def _other_changes(recipe: Recipe, padding: str | None = None) -> list[str]:
    padding = padding or _PADDING.get(recipe.padding)
    return [*([padding] if padding else []), *map(str, recipe.edits)]


def _padding_that_fails(recipe: Recipe, trials: Trials) -> str | None:
    """Name each side on which padding fails, so that no one way to pad is blamed for all."""
    if recipe.padding in ("own", "none"):
        return None
    failed = {each.recipe for each in trials.counted if each.differs}
    sides = [side for side in ("left", "right") if replace(recipe, padding=side) in failed]
    return f"padding on the {' or the '.join(sides)}" if sides else None


def _along(dimension: Dimension, failing: Failing, trials: Trials) -> tuple[str, str]:
    """Describe the sizes that fail and those that pass, all other changes being equal."""
    recipe, wrong, right = failing.recipe, set[int](), set[int]()
    size = recipe.size_of(dimension)
    alike = {each.with_size(dimension, size) for each in (recipe, failing.needs)}
    if Recipe().with_size(dimension, size) in alike:
        right.add(dimension.size)  # the example itself
    for trial in trials.counted:
        if trial.recipe.with_size(dimension, size) in alike:
            (wrong if trial.differs else right).add(trial.recipe.size_of(dimension))
    right -= wrong
    if len(wrong) > 1 and right and size == min(wrong) > max(right):
        return f"from {size} along {dimension}", f"right up to {max(right)}"
    if len(wrong) > 1 and len(right) > 1 and max(wrong) + 1 == min(right):
        return f"up to {max(wrong)} along {dimension}", f"right from {min(right)}"
    which = (
        f"all {len(wrong)} other sizes tried" if len(right) == 1 < len(wrong) else _numbers(wrong)
    )
    return f"at {which} along {dimension}", f"right at {_numbers(right)}" if right else ""


def _numbers(sizes: set[int]) -> str:
    return listed([str(size) for size in sorted(sizes)], _SHOWN)


def what_it_covered(
    agreeing: Sequence[Trial], dimensions: Sequence[Dimension], branches: Sequence[Branches]
) -> str:
    recipes = [each.recipe for each in agreeing]
    if not recipes:
        return "This match rests on your own samples alone: exploring confirmed no other input."
    parts = []
    for dimension in dimensions:
        sizes = {dimension.size, *(each.size_of(dimension) for each in recipes)}
        if len(sizes) > 1:
            parts.append(f"some sizes from {min(sizes)} to {max(sizes)} along {dimension}")
    parts = [listed(parts, _SHOWN)] if parts[_SHOWN:] else parts
    if sides := [side for side in ("right", "left") if any(e.padding == side for e in recipes)]:
        parts.append(f"padding on the {' and the '.join(sides)}")
    if edited := list(dict.fromkeys(repr(edit.name) for each in recipes for edit in each.edits)):
        parts.append(f"other values of {listed(edited, 3)}")
    if lines := set(_lines(branches, recipes, are_turned=True)):
        parts.append(f"both ways at {counted(len(lines), 'line')} where Python branches")
    covered = f": {_joined(parts)}" if parts else ""
    return f"They also agree on {counted(len(recipes), 'made-up input')}{covered}."


def what_it_missed(
    trials: Sequence[Trial], dimensions: Sequence[Dimension], branches: Sequence[Branches]
) -> Iterator[str]:
    recipes = [each.recipe for each in trials]
    varied = {dimension for each in recipes for dimension in each.resized}
    if stuck := [str(each) for each in dimensions if each not in varied]:
        yield (
            f"No other size along {listed(stuck, 3)} was compared: each was refused, or gave no "
            "finite result."
        )
    if lines := list(dict.fromkeys(_lines(branches, recipes, are_turned=False))):
        yield f"No usable input was found that takes the other way at {listed(lines, 3)}."
    for each in branches:
        decisions, turns = each.decisions, {}
        for site, recipe in each.too_large.items():
            if decisions[site].is_branch and site not in each.other_side:
                turns[decisions[site].line] = _changes(recipe)
        for line, size in list(turns.items())[:_SHOWN]:
            yield (
                f"The branch at {line} turns near {size}, which is too large to make up. To check "
                "it, pass a sample of that size."
            )


def _lines(branches: Sequence[Branches], counted: list[Recipe], *, are_turned: bool) -> list[str]:
    """Return the lines whose branch went both ways.

    Without `are_turned`, return instead those that depend on values and went only one way.
    """
    turned, by_value = [], []
    for each in branches:
        for site, decision in each.decisions.items():
            if decision.is_branch and each.other_side.get(site) in [*counted, Recipe()]:
                turned.append(str(decision.line))
            elif decision.is_branch and decision.inputs:
                by_value.append(str(decision.line))
    return turned if are_turned else [line for line in by_value if line not in turned]


def _joined(parts: Sequence[str]) -> str:
    return " and ".join(parts) if len(parts) < 3 else f"{', '.join(parts[:-1])}, and {parts[-1]}"
