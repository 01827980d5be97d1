"""Writes the benchmark's results as a page and a chart."""

import os
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
from models import NAMES
from published import KINDS

OURS = {
    "healthy": ("Healthy model, default options", 1.3, 1.25),
    "fault": ("One fault: located, explained, ranked, fix checked", 3.5, 1.5),
    "thorough": ("Unoptimised against optimised, `thorough=True`", 2, 1.4),
}
STEPS = {
    "Running both sides": "Load and run both sides untouched, and compare the outputs",
    "Running ONNX Runtime (CPU, unoptimised)": "Run the graph unoptimised, node by node",
    "Recording both sides": "Run the module again, to record its ops",
    "Comparing nodes": "Run both in step, each node on the reference's inputs",
    "Comparing fused nodes": "Compare the optimiser's fusions",
    "Checking fixes": "Load the patched model; run it, and both sides on a new input",
}
COUNTED = "resnet50", "vit"
GROWN = 30, 300
WAYS = {
    "outputs": "Outputs",
    "inputs": "Inputs",
    "samples": "Samples",
    "calls": "Calls of one faulty block",
    "steps": "Runs of eight LSTM steps",
}
PEERS = {
    "verification": "`torch.onnx.verification`",
    "dump": "Dump everything",
    "polygraphy": "Polygraphy, all outputs marked",
    "polygraphy_reduce": "Polygraphy `debug reduce`",
}
CONTESTS = {
    "Eager against ONNX, every node": ("every_node", "verification", "dump"),
    "Unoptimised against optimised, every node": ("thorough", "polygraphy"),
    "Finding one fault": ("fault", "polygraphy_reduce"),
}


def table(header, rows):
    return "\n".join(
        "| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def absolute(result):
    return result.get("stopped") or f"{result['seconds']:.1f} s, {result['bytes'] / 1e9:.1f} GB"


def relative(result, floor):
    return result.get("stopped") or ", ".join(
        f"{result[key] / floor[key]:.2f}x" for key in ("seconds", "bytes")
    )


def with_remark(result):
    remark = result.get("remark")
    if remark is None:
        return absolute(result)
    if isinstance(remark, bool):
        return f"{absolute(result)}, {'found' if remark else 'missed'}"
    return f"{absolute(result)}, {remark} {'alarm' if remark == 1 else 'alarms'}"


def cost(results):
    rows = [["Floor", "", *(absolute(results[f"floor {name}"]) for name in NAMES)]]
    for job, (label, seconds, memory) in OURS.items():
        cells = (relative(results[f"{job} {name}"], results[f"floor {name}"]) for name in NAMES)
        rows.append([label, f"{seconds}x, {memory}x", *cells])
    halves = (relative(results[f"float16 {name}"], results[f"floor {name}"]) for name in NAMES)
    rows.append(["The file against its float16 version, with every layer's share", "15x", *halves])
    return table(["Time, peak memory", "Limit", *NAMES.values()], rows)


def values(results):
    ratio = results["agreeing_arrays 100"]["remark"]
    rows = [["Comparing two agreeing 100 MB arrays, over summing both", f"{ratio:.1f}x", "3x"]]
    for name in COUNTED:
        share = results[f"downloads {name}"]["remark"]
        rows.append([f"{NAMES[name]}'s values that reach the host", f"{share:.1%}", "5%"])
    return table(["", "Measured", "Limit"], rows)


def steps(results):
    def row(job, label, names):
        shares = (
            sum(results[f"{job} {model}"]["steps"].get(name, 0) for name in names)
            / results[f"floor {model}"]["seconds"]
            for model in NAMES
        )
        return [label, *(f"{each:.2f}" for each in shares)]

    def of(job):
        met = dict.fromkeys(step for model in NAMES for step in results[f"{job} {model}"]["steps"])
        rest = [step for step in met if step not in STEPS]
        rows = [row(job, STEPS[step], [step]) for step in met if step in STEPS]
        return [*rows, row(job, "All else", rest)]

    titles = {"fault": "One fault, in floors", "every_node": "Every node, in floors"}
    return "\n\n".join(table([title, *NAMES.values()], of(job)) for job, title in titles.items())


def contests(results):
    def row(job):
        return [PEERS.get(job, "divergence"), *(with_remark(results[f"{job} {n}"]) for n in NAMES)]

    tables = (table([title, *NAMES.values()], map(row, jobs)) for title, jobs in CONTESTS.items())
    return "\n\n".join(tables)


def real_faults(results):
    found = results["real_faults all"]["remark"]
    tools = ("divergence", "verification", "dump", "polygraphy")
    rows = [
        [PEERS.get(tool, tool), *(found[kind].get(tool, "cannot") for kind in ("export", "fusion"))]
        for tool in tools
    ]
    note = (
        f"`torch.onnx.verification` can take only the {found['dynamo']} of those that come from "
        "the dynamo exporter."
    )
    return f"{table(['', 'Export faults', 'Wrong fusions'], rows)}\n\n{note}"


def growth(results):
    start_up = results["start_up"]

    def pair(label, before, after):
        a, b = results[before], results[after]
        return [label, absolute(a), absolute(b), relative(b, a)]

    rows = [
        pair("1,000 to 10,000 nodes", "chain 1000:1:8:32", "chain 10000:1:8:32"),
        pair("1 to 50 faults in 1,000 nodes", "chain 1000:1:256:256", "chain 1000:50:256:256"),
        pair(
            "0.8 GB to 8 GB of tensors, same live set",
            "chain 100:1:8192:256",
            "chain 1000:1:8192:256",
        ),
        pair(
            "2.4 GB of weights in a Hugging Face cache: floor to diagnosis",
            "large floor",
            "large diagnose",
        ),
    ]
    sessions = [results[f"chain {spec}"]["remark"] for spec in ("10000:1:8:32", "1000:50:256:256")]
    return (
        f"{table(['A faulty chain of MatMul and Add', 'From', 'To', 'Ratio'], rows)}\n\n"
        f"- The model is loaded {sessions[0]} times for 10,000 nodes, and {sessions[1]} times for "
        "50 faults.\n"
        f"- Resident memory changes by {results['repeated 100']['remark']} MB from the 10th "
        "diagnosis to the 100th.\n"
        f"- Beyond importing `onnx`, `import divergence` takes {start_up['import']:.2f} s and "
        f"`divergence --help` {start_up['help']:.2f} s (limit 0.2 s; medians of fresh processes)."
    )


def published(results):
    def row(kind, label):
        floor, ours = (results[f"published {kind}:{job}"] for job in ("floor", "default"))
        return [label, absolute(floor), relative(ours, floor), ours.get("remark", "")]

    rows = [row(*each) for each in KINDS.items()]
    return table(["Model", "Floor", "Default call (limit 10x, 2x)", "Verdict"], rows)


def directions(results):
    def row(way):
        small, large = (results[f"grown {way}:{count}"] for count in GROWN)
        return [WAYS[way], absolute(small), absolute(large), relative(large, small)]

    return table(["One fault, and", *map(str, GROWN), "Ratio"], map(row, WAYS))


def worker(results):
    here, there = (results[f"on_webgpu {where}"] for where in ("here", "worker"))
    seconds = [f"{each['seconds']:.1f} s" for each in (here, there)]
    row = [*seconds, f"{there['seconds'] / here['seconds']:.2f}x", "1.2x"]
    return table(["In the caller's process", "In the worker", "Ratio", "Limit"], [row])


def panel(axis, results, key, title):
    for at, (job, (_, seconds, memory)) in enumerate(OURS.items()):
        places = np.arange(len(NAMES)) + 0.27 * (at - 1)
        ratios = [results[f"{job} {name}"][key] / results[f"floor {name}"][key] for name in NAMES]
        axis.bar(places, ratios, 0.25, label=job)
        limits = [seconds if key == "seconds" else memory] * len(NAMES)
        axis.hlines(limits, places - 0.125, places + 0.125, "black", label=None if at else "limit")
    axis.set(title=f"{title}, in floors", xticks=range(len(NAMES)), xticklabels=NAMES.values())


def chart(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "divergence"})
    figure, axes = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    panel(axes[0], results, "seconds", "Time")
    panel(axes[1], results, "bytes", "Peak memory")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, metadata={"Date": None})


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    tools = ", ".join(f"{name} {version(name)}" for name in ("torch", "onnxruntime", "polygraphy"))
    return (
        f"Measured on {os.cpu_count()} cores of {processor[1] if processor else 'a CPU'}, with "
        f"{tools}."
    )


def fill(path, sections):
    """Fill a page's marked sections, and leave its prose alone."""
    page = path.read_text()
    for name, text in sections.items():
        before, _, after = re.split(rf"<!-- /?{name} -->", page)
        page = f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}"
    path.write_text(page)


def write(results, docs):
    """A section whose jobs have not been run stays as it is."""
    page = docs / "benchmarks.md"
    fill(page, {"machine": machine()})
    sections = {
        "cost": cost,
        "steps": steps,
        "values": values,
        "published": published,
        "peers": contests,
        "faults": real_faults,
        "worker": worker,
        "growth": growth,
        "directions": directions,
    }
    for name, section in sections.items():
        with suppress(KeyError):
            fill(page, {name: section(results)})
    with suppress(KeyError):
        chart(results, docs / "benchmarks.svg")
