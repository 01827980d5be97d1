"""Compares full-size architectures on a GPU, in each way that people use one.

Prints a line for each job, with its time in floors: one forward pass, plus one session built and
run. The reports go to the log. Each model has a process of its own.
"""

import argparse
import copy
import logging
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime as ort
import torch
from gpu_models import LARGE, MODELS, NEED_DYNAMO
from models import plant
from onnxruntime.transformers.float16 import convert_float_to_float16

import divergence as dv

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROVIDER = "cuda" if "CUDAExecutionProvider" in ort.get_available_providers() else "cpu"
PROVIDERS = [f"{PROVIDER.upper()}ExecutionProvider"]
JOBS = "file export torch planted half_module half_file session every_node autocast".split()  # noqa: SIM905
CHOICES = {"tie", "amplified"}
RESULT = "=> "  # starts the lines of a child that are not for the log alone


class Jobs:
    """Each job returns a report, and whether it is the right one."""

    def __init__(self, name, folder):
        torch.manual_seed(0)
        self.module, self.x = (MODELS | LARGE)[name]()
        self.name, self.folder, self.seconds = name, Path(folder), 0.0
        self.path = self._exported("model", self.module.eval(), self.x)
        self.gpu_module, self.gpu_x = copy.deepcopy(self.module).to(DEVICE), self.x.to(DEVICE)

    def floor(self):
        for _ in range(2):  # the first pays for starting CUDA
            start = time.perf_counter()
            with torch.no_grad():
                self.gpu_module(self.gpu_x)
            session = ort.InferenceSession(self.path, providers=PROVIDERS)
            session.run(None, {session.get_inputs()[0].name: self.x.numpy()})
        assert session.get_providers()[0] == PROVIDERS[0]
        return time.perf_counter() - start

    def file(self):
        return self._healthy(self.path, dv.OnnxRuntime(self.path, PROVIDER), self.x)

    def every_node(self):
        return self._healthy(self.path, dv.OnnxRuntime(self.path, PROVIDER), self.x, thorough=True)

    def export(self):
        return self._healthy(self.gpu_module, dv.OnnxRuntime(self.path, PROVIDER), self.gpu_x)

    def session(self):
        return self._healthy(
            self.module, ort.InferenceSession(self.path, providers=PROVIDERS), self.x
        )

    def torch(self):
        return self._healthy(self.module, dv.Eager(self.module, device=DEVICE), self.x)

    def compiled(self):
        return self._healthy(self.gpu_module, torch.compile(self.gpu_module), self.gpu_x)

    def planted(self):
        model = onnx.load(self.path)
        node = plant(model)
        faulty = dv.OnnxRuntime(self._saved("planted", model), PROVIDER)
        report = self._compare(self.gpu_module, faulty, self.gpu_x)
        found = [
            (node in s.nodes, s.cause, bool(s.fix))
            for s in report.suspects
            if s.cause not in CHOICES
        ]
        return report, found == [(True, "weights", True)]

    def half_file(self):
        half = self._saved(
            "converted", convert_float_to_float16(onnx.load(self.path), keep_io_types=True)
        )
        return self._in_float16(self.path, half, self.x)

    def half_module(self):
        module = copy.deepcopy(self.gpu_module).half()
        x = self.gpu_x.half() if self.x.is_floating_point() else self.gpu_x
        return self._in_float16(module, self._exported("half", module, x), x)

    def autocast(self):
        narrow = dv.Eager(self.gpu_module, autocast=torch.bfloat16)
        report = self._compare(self.gpu_module, narrow, self.gpu_x)
        return report, is_rounding(report)

    def _exported(self, stem, module, x):
        path = self.folder / f"{stem}.onnx"
        torch.onnx.export(module, (x,), path, dynamo=self.name in NEED_DYNAMO, opset_version=18)
        return path

    def _saved(self, stem, model):
        path = self.folder / f"{stem}.onnx"
        onnx.save(model, path, save_as_external_data=self.name in LARGE, location=f"{stem}.data")
        return path

    def _compare(self, *sides, **options):
        start = time.perf_counter()
        report = dv.find_first_divergence(*sides, **options)
        self.seconds = time.perf_counter() - start
        return report

    def _healthy(self, *sides, **options):
        report = self._compare(*sides, **options)
        if report.verdict != "diverged":
            return report, report.verdict == "match" and not report.suspects
        if self.name == "faster_rcnn":  # its scores nearly tie
            return report, all(s.cause in CHOICES and s.op_type != "If" for s in report.suspects)
        return report, all(s.fix and "tf32" in s.fix.description for s in report.suspects)

    def _in_float16(self, reference, half, x):
        report = self._compare(reference, dv.OnnxRuntime(half, PROVIDER), x)
        first = report.first
        if self.name == "unet" and PROVIDER == "cuda":  # its float16 means really overflow there
            return report, bool(
                first and first.op_type == "ReduceMean" and first.fix and first.fix.is_patch
            )
        if "does not load" in str(report):  # BERT's float16 export really mixes two types
            return report, first.cause != "unknown"
        return report, is_rounding(report)


def is_rounding(report):
    causes = {suspect.cause for suspect in report.suspects}
    return report.verdict != "inconclusive" and causes <= {*CHOICES, "precision", "non-finite"}


def jobs_of(name, jobs):
    """The converter's float16 Faster R-CNN is not a valid graph."""
    return [job for job in jobs if (name, job) != ("faster_rcnn", "half_file")]


def run_here(name, jobs):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        model = Jobs(name, folder)
        floor = model.floor()
        for job in jobs_of(name, jobs):
            try:
                report, is_right = getattr(model, job)()
            except Exception as error:
                print(
                    f"{RESULT}MISS {name} {job}: {type(error).__name__}\n{traceback.format_exc()}"
                )
                continue
            blamed = " ".join(sorted({f"{s.op_type}:{s.cause}" for s in report.suspects})[:3])
            mark = "ok" if is_right else "MISS"
            cost = f"{model.seconds:.1f} s, {model.seconds / floor:.0f}x"
            print(f"{RESULT}{mark} {name} {job}: {report.verdict} {blamed} ({cost})")
            print(report, flush=True)


def run_in_child(name, jobs, log, seconds):
    command = [sys.executable, "-u", __file__, name, "--child", "--jobs", *jobs]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        with suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=seconds)
        child.kill()
        output = child.communicate()[0]
    with log.open("a") as file:
        file.write(output)
    lines = [line.removeprefix(RESULT) for line in output.splitlines() if line.startswith(RESULT)]
    lines += [f"MISS {name} {job}: not finished" for job in jobs_of(name, jobs)[len(lines) :]]
    print(*lines, sep="\n", flush=True)
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS | LARGE))
    parser.add_argument("--jobs", nargs="+", default=JOBS, choices=[*JOBS, "compiled"])
    parser.add_argument(
        "--log", type=Path, default=Path(tempfile.gettempdir(), "divergence-gpu.log")
    )
    parser.add_argument("--seconds", type=int, default=600, help="for each model")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return run_here(*arguments.models, arguments.jobs)
    lines = []
    for name in arguments.models:
        lines += run_in_child(name, arguments.jobs, arguments.log, arguments.seconds)
    right = sum(line.startswith("ok") for line in lines)
    print(f"{right} of {len(lines)} right, with torch on {DEVICE} and ONNX Runtime on {PROVIDER}.")
    print(f"The reports are in {arguments.log}.")
    return right != len(lines)


if __name__ == "__main__":
    sys.exit(main())
