"""Makes a precision plan from the runs of two ONNX files on the user's samples."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, cast

from divergence import budgets
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.screen import Screen
from divergence.comparison.stages import narrowness
from divergence.comparison.variants import GraphVariant
from divergence.dialect import comparing, either
from divergence.errors import DivergenceError
from divergence.mapper.align import align
from divergence.planner.choice import ENOUGH_SAMPLES, Choice
from divergence.planner.headroom import near_overflow
from divergence.planner.trials import Trials
from divergence.progress import tracker, within_time
from divergence.report.plan import PlanStep, PrecisionPlan
from divergence.report.text import counted
from divergence.rewriter.mixed.layers import REQUANTISING_PASS, Layer, Layers
from divergence.rewriter.mixed.links import Graph, pairs_by_name
from divergence.rewriter.mixed.mixer import Mixer, names_of
from divergence.search.state import Search

_HELD_OUT = 4  # every fourth sample is held out of the search
_HIDDEN = 10  # times the target; per-op float16 rounding alone does not add that much


def make_plan(
    screen: Screen, samples: Iterable[Any], target: float, notes: list[str]
) -> PrecisionPlan:
    runs, left_out = _gathered(screen, samples, notes)
    reference, candidate = _checked(runs[0])
    layers = _layers(runs[0], reference, candidate)
    trials, everyone = Trials(Mixer(layers), runs, candidate), range(len(runs))
    unseen = everyone[_HELD_OUT - 1 :: _HELD_OUT]
    unseen = unseen if len(runs) - len(unseen) >= ENOUGH_SAMPLES else range(0)
    choice = Choice(trials, [at for at in everyone if at not in unseen], target)
    kept, scores = _search(trials, choice, target, notes)
    if unseen and fmean(scores[at] for at in choice.samples) <= target < fmean(scores):
        notes.append(
            "The samples that were held out missed the target, so the search took them in."
        )
        choice.samples, unseen = everyone, range(0)
        kept, scores = _search(trials, choice, target, notes, is_ranked=True)
    steps = tuple(_steps(trials, kept, scores))
    model = trials.mixer.model(kept) if kept else candidate.model
    return PrecisionPlan(
        nodes=names_of(kept),
        metric=runs[0].acceptance.metric_name,
        target=target,
        score=fmean(scores),
        held_out_score=fmean(scores[at] for at in unseen) if unseen else None,
        samples=len(runs),
        held_out=len(unseen),
        size=model.size,
        float_size=reference.model.size,
        quantised=layers.is_quantised,
        total=len(names_of(layers.choices)),
        steps=steps,
        notes=tuple(dict.fromkeys([*notes, *_notes_on(layers, kept)])),
        left_out=left_out,
        _model=model.in_memory(),
    )


def _gathered(
    screen: Screen, samples: Iterable[Any], notes: list[str]
) -> tuple[list[SampleRun], str]:
    """Return the runs of the samples that show something, and which samples were left out."""
    runs, size, blank, left_out = list[SampleRun](), 0, 0, ""
    for run in screen.run_all(samples):
        _refuse_failure(run)
        notes += [*run.notes, *(f"Beware that {each}." for each in run.caveats)]
        if size > budgets.PLANNED_BYTES:
            left_out = f"only the first {run.index} samples fit in the memory"
            break
        if run.agreement.is_blank:
            blank += 1
        else:
            runs.append(run)
            size += run.nbytes
    if screen.doubt:
        raise DivergenceError(screen.doubt)
    if not runs:
        raise DivergenceError("Every output is empty or all NaN. Give samples with real data.")
    if blank:
        notes.append(f"{counted(blank, 'sample')} showed nothing, and did not count.")
    if left_out := left_out or screen.left_out:
        notes.append(f"Not every sample was used: {left_out}.")
    return runs, left_out


def _refuse_failure(run: SampleRun) -> None:
    for which, side in (("float", run.reference), ("other", run.candidate)):
        if failure := side.failure:
            raise DivergenceError(
                f"The {which} model fails on sample {run.index}: {failure.message.rstrip('.')}. "
                f"{comparing()} names the node."
            )


def _checked(run: SampleRun) -> tuple[GraphVariant, GraphVariant]:
    reference, candidate = run.reference, run.candidate
    assert reference.is_graph and candidate.is_graph
    if narrowness(reference) > narrowness(candidate):
        raise DivergenceError(
            "The first model has fewer bits than the second. Pass the float one first."
        )
    return reference, candidate


def _layers(run: SampleRun, reference: GraphVariant, candidate: GraphVariant) -> Layers:
    wide, narrow = Graph(reference.model), Graph(candidate.model)
    pairs = {theirs: ours for ours, theirs in run.links}
    pairs |= pairs_by_name(wide, narrow) or _pairs_by_value(reference, candidate, pairs)
    layers = Layers(wide, narrow, pairs | dict(zip(candidate.names, reference.names, strict=True)))
    if not layers.choices:
        raise DivergenceError(
            "The second model has no quantised or 16-bit layer that the first has in float. Pass "
            "the file that the quantiser or converter read, and the one that it wrote."
        )
    return layers


def _pairs_by_value(
    reference: GraphVariant, candidate: GraphVariant, inputs: dict[str, str]
) -> dict[str, str]:
    search = Search(reference.program([]), candidate.program([]))
    search.reduced_precision = True
    align(search, inputs)
    return search.pairs_in_shape()


def _search(
    trials: Trials, choice: Choice, target: float, notes: list[str], *, is_ranked: bool = False
) -> tuple[list[Layer], list[float]]:
    """Return the layers to keep, and each sample's score with them on the user's own side."""
    samples, before = choice.samples, trials.on_users_side(())
    is_met = fmean(before[at] for at in samples) <= target
    if is_met and not trials.is_strict:
        return [], before
    with within_time("the search"):
        if is_met and fmean(trials.scores((), samples)) <= _HIDDEN * target:
            return [], before
        if is_met:
            notes.append(
                "On the CPU the model meets the target as it is, because chains of float16 ops run "
                "in float32 there. With real float16, as on a GPU, it needs these nodes."
            )
        if (least := fmean(trials.scores(choice.ranked, samples))) == math.inf:
            notes.append(
                "Even with every layer in float the score is not finite. Check the metric."
            )
            return [], before
        if least > target:
            notes.append(
                f"Even with every layer in float the score is {least:.3g}, so the models differ in "
                f"more than precision. {comparing()} tells where."
            )
            choice.aim_at(least)
        if not is_ranked:
            choice.rank()
        choice.choose()
        floats = [cast("GraphVariant", trials.runs[at].reference) for at in samples]
        risky = near_overflow(trials.mixer.layers, floats)
        if added := [each for each in risky if each not in choice.best]:
            choice.best = [*choice.best, *added]
            notes.append(
                f"Nodes such as {added[0].names[0]!r} are kept because their values come close to "
                "the end of float16's range, which other samples may pass."
            )
    if tracker().not_reached:
        notes.append("The time limit passed, so this is the best so far. Fewer nodes may do.")
    return _confirmed(trials, choice)


def _confirmed(trials: Trials, choice: Choice) -> tuple[list[Layer], list[float]]:
    """Score the chosen layers on the whole model, and add more until the target is met.

    A whole model rounds a little differently from its segments, so it may need more layers.
    """
    tracker().begin("Checking the mixed model")
    tracker().lift_time_limit()
    kept, count = choice.best, max(len(choice.best), 1)
    while True:
        scores = trials.on_users_side(kept)
        is_met = fmean(scores[at] for at in choice.samples) <= choice.target
        if is_met or len(kept) == len(choice.ranked):
            return kept, scores
        size = len(kept)
        while len(kept) == size:
            kept, count = choice.leading(count, beside=kept), count + 1 + count // 4


def _steps(trials: Trials, kept: Sequence[Layer], scores: list[float]) -> Iterator[PlanStep]:
    """Yield the score and the size as more and more of the kept layers are in float.

    The first and last are scored on the user's own side, and those between as in the search. With
    strict trials, the first is scored as in the search too.
    """
    tracker().begin("Measuring the trade-off")
    stride = -(-len(kept) // budgets.PLAN_STEPS) or 1
    between = () if tracker().not_reached else range(stride, len(kept), stride)
    before = trials.scores((), range(len(scores))) if kept and trials.is_strict else None
    yield PlanStep(
        (), fmean(before or trials.on_users_side(())), trials.mixer.layers.narrow.model.size
    )
    if not kept:
        return
    last = 0
    for count in [*between, len(kept)]:
        found = scores if count == len(kept) else trials.scores(kept[:count], range(len(scores)))
        yield PlanStep(
            names_of(kept[last:count]), fmean(found), trials.mixer.model(kept[:count]).size
        )
        last = count


def _notes_on(layers: Layers, kept: Sequence[Layer]) -> Iterator[str]:
    names = names_of(kept)
    if any(name.startswith("#") for name in names):
        yield (
            "Nodes without a name are given by position, and no quantiser can leave those out. "
            f"Use {either('plan.model', 'the model that --save writes')}, or name the nodes first."
        )
    known = {node.name for node in layers.wide.model.nodes}
    if split := [n for n in names if n not in known and n.removesuffix("_MatMul") in known]:
        yield f"The dynamic quantiser renames each Gemm, and knows it only as {split[0]!r}."
    if kept and not layers.is_quantised:
        yield (
            "OnnxModel is in onnxruntime.transformers.onnx_model. Other converters take the same "
            "names, but may leave casts to float16 between two kept nodes, or write a file that "
            "does not load. Check what they give."
        )
    if guarded := [n for each in kept if layers.guards(each, [each]) for n in each.names]:
        yield (
            f"Keep the whole list. ONNX Runtime's {REQUANTISING_PASS} pass quantises a node such "
            f"as {guarded[0]!r} again at load, if the nodes on both sides of it are quantised."
        )
