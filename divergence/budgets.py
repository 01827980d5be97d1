"""How much work each search may do.

Every budget is a count of trials, elements or bytes, and none is a time. So a report does not
depend on the machine's speed or load. Only `time_limit` and the limits for a hang read a clock.
"""

# Samples
KEPT_SAMPLE_BYTES = 256 << 20  # of samples and their outputs, kept to check fixes on
ROUND_BYTES = 1 << 30  # of samples that wait for a device's next session
IDLE_SEARCHES = 3  # searches of further diverging samples that find no new fault, before stopping
READINGS = 12  # ways to pair the inputs by order; each costs a run
CROSSINGS = 6  # other orders of inputs that look alike; each costs a run
OUTPUT_PARTNERS = 8  # closest matches for an output not paired by name; each is compared in full
WITNESSES = 4  # earlier samples that are kept, to try rival pairings on

# Values that are kept, so as not to compute or read them again
KEPT_TRACE_BYTES = 256 << 20  # of the results of a module's traced run
LARGE_OUTPUT_BYTES = 128 << 20  # past this, a run's outputs are not copied or held without need
KEPT_WEIGHT_BYTES = 512 << 20  # of the weights that a search reads from a file again and again

# Exploring
GROWN_VALUE_BYTES = 256 << 20  # the model's largest value may grow to this on a made-up input
CHEAP_VALUE_BYTES = 2 << 20  # far larger sizes are tried anyway while the largest value fits this
LONGEST_AXIS = 4100  # beyond this, a value is taken to grow with the square of an axis
LONGEST_CHEAP_AXIS = 300  # the longest axis to try when no threshold in the code suggests it
PAIRED_DIMENSIONS = 4  # that are also tried two at a time
WATCHED_RUNS, FEWEST_WATCHED_RUNS = 96, 24  # runs of a module alone, to flip its branches
WATCHED_BYTES = 32 << 20  # the module's largest value, times the number of those runs
SOLVING_STEPS = 4  # towards one threshold, by one size or value
SCANNED_SIZES = 24  # up to this, every smaller size is tried; beyond it, they are bisected
LONGER_RUN, SPARE_STEPS = 16, 4096  # see `seems_endless`
HARMLESS_SEARCHES = 3  # searches that may end in a tie or rounding; for sizes and for branches

# Locating
FUSION_ROUNDS = 8  # wrong fusions to look for; each costs a bisection
TRIMMED_WINDOW = 32  # nodes; a window up to this size is also trimmed node by node
WIDENED_FINDINGS = 3  # findings grown to their fusion if a runtime compiles; up to 12 loads each
FAILED_LOADS = 32  # of a runtime that compiles; enough to narrow down three or four nodes
CRASHES = 8  # after so many nodes of one type have ended a worker, the rest are not tried
LAST_CHOICES = 4  # ops of a differing window that are tried as a flipped choice
UPSTREAM_OPS = 6  # ops before one that amplifies an error, which are tried as its cause
NODE_REPEATS = 64  # runs of each node, at most. A race may show in only one run of ten
ALL_REPEATS, REPEATED_BYTES = 1 << 13, 1 << 32  # runs of all nodes together, and what they read
PREPROCESSING_WORK = 1 << 36  # bytes of model, times the combined mistakes that are tried
CONFIRMATIONS = 3  # runs of the whole model that must agree once passes are disabled

# Mapping
SHORTCUTS = 16  # past missing or surplus ops; each costs a run of the region
SHORTCUT_OPS = 256  # at the end of a region, in which shortcuts are looked for
NEAR_VALUES = 8  # matches taken from the fingerprint index; a zero tensor is near very many
ANCHOR_LAYERS = 24  # layers after the sides parted, which are searched for matching weights
DOUBTED_OPS = 32  # ops before a faulty region, on either side, whose pairing is checked again
OTHER_PAIRS = 32  # for those ops; each costs a run of them and of the region
RESUMED_VALUES = 48  # of the subject, to propose pairs for
PROPOSALS = 4  # for each of those values
FUSED_PROPOSALS = 16  # for a vendor's op, which may stand for any number of ops

# Ranking
MEASURED_FINDINGS = 10  # each costs a run from its node to the outputs
MEASURED_MIXINGS = 64  # ops that mix a batch's rows; each costs a run of one row
RANKING_WORK = 1 << 32  # elements that measuring a narrow model's layers may compute
OP_OVERHEAD = 1 << 13  # elements that take as long as starting one op
LEADING_LAYERS = 3  # the worst layers that only round to 16 bits; ranked exactly, not estimated
FIRST_GROUPS = 24  # of a narrow model's layers, which are always measured

# Explaining
LEADING_FINDINGS = 10  # findings for which every cause is tried
FOLLOWING_FINDINGS = 200  # later findings, for which only the leading ones' causes are tried
EDITS = 48  # that one cause may propose; each costs a run of the region
ATTRIBUTE_EDITS = 200  # for attributes and arguments, whose legal values are many
FEWEST_EDITS, EDITED_BYTES = 16, 1 << 31  # a large region gets fewer edits, down to this many
RECHECKS = 16  # other inputs for an edit that agrees, where each result has only a few elements
MODULE_RERUNS = 4  # for each kind of change to the whole module
OTHER_CALLS = 8  # of the module, with other values for the arguments that the graph lacks
OTHER_INPUTS, OTHER_INPUT_ELEMENTS = 12, 1 << 28  # traces on other samples, and all their values
FEWEST_OTHER_INPUTS = 2
AGREEING_RUNS = 3  # samples of other sizes that agree, whose paths are compared with this one's
SLOW_REFERENCE_ELEMENTS = 1 << 18  # for ops that onnx.reference computes element by element
REFERENCE_ELEMENTS = 1 << 22  # for the ops that it leaves to numpy
FIXES_CHECKED_ALONE = 3  # if they fail together; each costs a run of the whole model
LAST_CALLS, LAST_OPS = 3, 8  # of a region, whose arguments are tried
FRESH_SESSIONS = 3  # each of which may pick other algorithms
RACE_RUNS = 32  # in one session, where a race is suspected
CURED_SESSIONS = 5  # each with RACE_RUNS runs: by luck, a race may skip one whole session
EQUAL_SIZES = 4  # constants of one value that are changed one at a time
ARGUMENT_VALUES = 2  # scalars of a region that are tried as a dropped argument
FLOAT_WEIGHTS = 4  # the float weights most like a quantised one, which are compared in full
LIKEST_WEIGHTS, JOINT_WEIGHTS = 3, 16  # substitutes for one unmatched constant; joint changes
LAST_SCALARS = 8  # of a region, which are tried
PATCHES = 16  # other ways to write a node; each costs a load on both sides
COSTLY_PATCHES = 3  # the same, where a load compiles, or a run may end the worker
WIDENED_NODES = 48  # in one run, after an overflow; more would no longer be a fix for one place
DROPPED_ATTRIBUTES = 8  # of a node, that are left out in turn to see whether its fault needs them
SHRINKS, FEWEST_SHRINKS, SHRUNK_BYTES = 96, 48, 1 << 33  # smaller inputs that a fault is tried on
SECANT_STEPS = 12  # to fit a scalar, which takes about five where it gets anywhere

# Programs
KEPT_CALL_BYTES = 512 << 20  # of the inputs and outputs of one run's calls
KEPT_TRANSFORM_BYTES = 64 << 20  # likewise, for modules without weights
KEPT_CALLS, KEPT_MODELS = 20_000, 64  # of one run
RANDOM_REPEATS = 3  # further runs of a program that draws random numbers, which may agree by luck
GUIDED_RUNS = 3  # more runs of the candidate, each of which may get further than the one before
UNORDERED_CALLS = 64  # among which a call's partner is looked for, if they come in no fixed order
INPUT_TRIALS = 12  # inputs of one call that are put back one at a time
SOURCE_PICTURES = 16  # of a sample, in which an input is looked for

# Planning
PLANNED_BYTES = 4 << 30  # of samples and both sides' outputs, which every trial needs
PLAN_STEPS = 12  # in the table of the trade-off; each costs a trial
RANKING_SAMPLES = 4  # on which each layer's harm is measured

# Reproducing
REMOVED_NODES = 512  # that are tried for removal from a grown graph
REMOVAL_WORK = 30_000  # nodes that all those tries together may run


def seems_endless(steps: int, examples_steps: int) -> bool:
    """Tell whether a run on a made-up input has gone far beyond the run on the user's own."""
    return steps > LONGER_RUN * examples_steps + SPARE_STEPS


def affordable(work: int, each: int, fewest: int, most: int) -> int:
    """Return how many trials of some cost fit into an amount of work, within two bounds."""
    return min(max(work // (each + 1), fewest), most)
