"""`frozen-value`: the graph stores a tensor that the module works out anew each time."""

from divergence.causes.case import Case
from divergence.causes.cause import AN_EXPORT, NOTHING_MISSING, Diagnosis, cause
from divergence.causes.messages import Evidence
from divergence.causes.stored.differences import how_it_differs
from divergence.causes.stored.patch import first_reader
from divergence.causes.stored.substitution import substitution
from divergence.causes.tracing.dependence import RANDOM_NUMBERS, changes_with, decider, same_ops
from divergence.numerics.fingerprint import Fingerprint
from divergence.program.program import Program


@cause(AN_EXPORT, NOTHING_MISSING, cheap=True)
def frozen_tensor(case: Case) -> Diagnosis | None:
    """Test whether a wrong constant is a tensor that the module computes anew on each run.

    The region agrees with the module's own tensor, but copying that in would suit only one run.
    """
    baseline, given = case.result.stage.baseline, substitution(case)
    if baseline.is_graph or not given:
        return None
    name, option = next(iter(given.items()))
    how, node = how_it_differs(case.constants[name], option.value), first_reader(case, name)
    state = baseline.module.state or ()
    if kept := next((each.label for each in given.values() if each.label in state), None):
        template = (
            "Each run of the module changes {name}, and the graph holds it as a constant: {how}."
        )
        advice = "Pass that state in as an input and return it as an output, and export again."
        return Diagnosis(
            "frozen-value", Evidence(template, name=kept, how=how), advice=advice, node=node
        )
    if option.label or not (source := _decider_of(case, option.name)):
        return None
    # `torch.tensor` and `torch.from_numpy` hand their result to an op of their own.
    lifts = [op for op in case.baseline.consumers[option.name] if op.op_type == "lift_fresh"]
    makers = case.baseline.ancestors([option.name], case.baseline.input_dependent.__contains__)
    makers = makers or lifts
    line = case.baseline.place(makers[0]).source if makers else None
    if source == RANDOM_NUMBERS:
        template = (
            "forward draws from {source} on each run, and the graph holds one draw, {name!r}."
        )
        advice = "Draw them outside the model and pass them in as an input."
        return Diagnosis(
            "nondeterministic",
            Evidence(template, source=source, name=name),
            advice=advice,
            node=node,
        )
    template = (
        "The constant {name!r} was worked out at export{line}, and PyTorch now has another: {how}. "
        "With that one it agrees. {only}"
    )
    at = f", at {line}" if line else None
    words = Evidence(template, name=name, line=at, how=how, only=changes_with(source))
    advice = "Build it with tensor ops from the inputs and their sizes, and export again."
    place = case.baseline.place(option.maker) if option.maker else None
    return Diagnosis("frozen-value", words, (), advice, place, node)


def _decider_of(case: Case, value: str) -> str | None:
    """Name the part of the input that changes a baseline value, if one is found."""
    reader = next(op for op in case.region.ops if value in op.inputs or value in op.outputs)
    at = [*reader.inputs, *reader.outputs].index(value)
    own = same_ops(case, case.baseline, reader)

    def values(program: Program) -> object:
        seen, ops = set(), same_ops(case, program, reader)
        if len(ops) == len(own):  # other ops of its line may follow other things
            ops = [ops[own.index(reader)]]
        for op in ops:
            for name in [*op.inputs, *op.outputs][at : at + 1]:
                if name in program.producer:
                    found = program.fingerprints.get(name)
                else:
                    found = Fingerprint.of(program.source(name))
                if found:
                    seen.add((found.shape, found.sample.tobytes()))
        return seen

    return decider(case, values)
