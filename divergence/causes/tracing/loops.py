"""`frozen-value`: tracing fixed the number of a loop's iterations."""

from divergence.causes.case import Case
from divergence.causes.cause import AN_EXPORT, Diagnosis, cause
from divergence.causes.messages import Evidence, call_name
from divergence.causes.tracing.dependence import decider, same_ops
from divergence.program.program import Op, Read

_NO_LOOP = "Use a tensor op over the whole axis, or a scripted loop, and export again."


@cause(AN_EXPORT)
def frozen_loop(case: Case) -> Diagnosis | None:
    return _unrolled(case) or _split(case) or _routed(case)


def _unrolled(case: Case) -> Diagnosis | None:
    """Test whether the missing ops are the later iterations of a loop that tracing unrolled."""
    program, missing, op = case.baseline, case.region.missing, case.region.op
    if not missing or not op or not (case.has_dynamic_axes or program.reads):
        return None
    place = program.place(op)
    turns = same_ops(case, program, op)
    kept = [t for t in turns if t.outputs[0] in case.search.matched and t not in missing]
    enough = 1 if program.reads else 2
    if place.source is None or len(kept) < enough or kept[-1].index > missing[0].index:
        return None
    count = len({each.call or each for each in turns})
    is_counted = any(_decides_turns(read, turns, count) for read in program.reads)
    # A function that is called twice is no loop.
    if not (is_counted or decider(case, lambda run: len(same_ops(case, run, op)))):
        return None
    template = (
        "{call} runs {count} times here for this input. Tracing unrolled the loop for the export's "
        "example: without the later turns, PyTorch gives the graph's result. The graph cannot "
        "take more turns than that example did."
    )
    words = Evidence(template, call=call_name(op), count=count)
    return Diagnosis("frozen-value", words, advice=_NO_LOOP)


def _decides_turns(read: Read, turns: list[Op], count: int) -> bool:
    """Tell whether Python read the iteration count, or read a condition between two iterations."""
    if type(read.value) is int:
        return read.value == count
    return turns[0].index < read.position <= turns[-1].index


def _split(case: Case) -> Diagnosis | None:
    """Test whether Python iterates over a tensor of data-dependent length, which a Split fixed."""
    splits = [node for node in case.nodes if node.op_type == "Split"]
    unbinds = [op for op in case.region.ops if op.op_type == "unbind"]
    if len(splits) != 1 or len(unbinds) != 1:
        return None
    now, was = len(unbinds[0].outputs), len(splits[0].outputs)
    place = case.baseline.place(unbinds[0])
    if now == was or not any((it.value, it.place) == (now, place) for it in case.baseline.reads):
        return None
    template = (
        "Python takes {now} parts from a tensor whose length depends on the input's values. The "
        "graph always splits it into {was}."
    )
    return Diagnosis("frozen-value", Evidence(template, now=now, was=was), (), _NO_LOOP, place)


def _routed(case: Case) -> Diagnosis | None:
    """Test whether Python reads a tensor's values, and the missing op runs only for some inputs."""
    if not (case.baseline.reads_data and case.region.missing and (op := case.region.op)):
        return None
    line = case.baseline.place(op).source  # each turn may be in another module, as experts are
    if not (source := decider(case, lambda run: sum(run.place(o).source == line for o in run.ops))):
        return None
    template = (
        "How often PyTorch runs {call} here depends on {source}, which Python reads. The graph "
        "holds only what ran for the export's example, and is right only for inputs like that."
    )
    advice = "Run every path and mask the results with tensor ops, and export again."
    return Diagnosis(
        "frozen-value", Evidence(template, call=call_name(op), source=source), advice=advice
    )
