"""Compare a pretrained model's `generate()` with Optimum's: step by step, and as two programs.

    python tests/optimum_steps.py {t5,whisper,smollm2} FOLDER

An export that is already in FOLDER is reused. The exit code is 1 unless every healthy comparison
matches, and every planted fault is named.

Optimum needs an older `transformers` than the other tests do. The first run installs both under
`.tools/`, and that folder goes first on the path, so this script needs a process of its own.
"""

import argparse
import hashlib
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from pathlib import Path

import torch
from optimum_programs import check_chat, check_transcription

import divergence as dv

PINNED = [
    "optimum==2.1.0",
    "optimum-onnx==0.1.0",
    "transformers==4.57.6",
    "tokenizers==0.22.2",
    "huggingface_hub==0.36.2",
]
TOOLS = Path(__file__).resolve().parents[1] / ".tools"
GREEDY = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}


def install_optimum():
    """Return a folder with the pinned packages, and install them there if it is the first time."""
    key = " ".join([*PINNED, sys.implementation.cache_tag, sysconfig.get_platform()])
    site = TOOLS / f"optimum-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    if site.exists():
        return site
    TOOLS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TOOLS) as scratch:
        # Moved into place when complete, so that an interrupted install is never reused.
        partial = Path(scratch, "site")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", partial]
        # Their dependencies would shadow the torch and ONNX Runtime that are under test.
        subprocess.run([*install, "--no-deps", *PINNED], check=True)
        subprocess.run([*install, "--upgrade", "requests"], check=True)
        if not site.exists():  # another run may have finished first
            partial.rename(site)
    return site


def export(name, task, folder):
    from optimum.exporters.onnx import main_export

    finished = folder / "exported"
    if not finished.exists():
        main_export(name, folder, task=f"{task}-with-past", do_validation=False)
        finished.touch()


def generate_on_both(module, deployed, session, prompt):
    """Return the calls of the module and of the session, which must generate the same tokens."""
    with dv.capture(module) as module_calls:
        expected = module.generate(**prompt, **GREEDY)
    with dv.capture(session) as session_calls:
        actual = deployed.generate(**prompt, **GREEDY)
    assert torch.equal(expected, actual), f"PyTorch generates {expected}, and Optimum {actual}"
    assert len(module_calls) == len(session_calls) >= GREEDY["max_new_tokens"]
    print(f"Both generate {expected.tolist()} in {len(module_calls)} calls.", flush=True)
    return module_calls, session_calls


def t5(folder):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google-t5/t5-small"
    export(name, "text2text-generation", folder)
    module = AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    deployed = ORTModelForSeq2SeqLM.from_pretrained(folder, use_merged=True)
    text = "translate English to German: The house is wonderful."
    prompt = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")

    session = deployed.decoder.session
    module_calls, session_calls = generate_on_both(module, deployed, session, prompt)
    return module, {
        "merged decoder": (folder / "decoder_model_merged.onnx", module_calls),
        "decoder with past": (folder / "decoder_with_past_model.onnx", module_calls[1:]),
        "Optimum's session": (session, session_calls),
    }


def whisper(folder):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq

    name = "openai/whisper-tiny"
    export(name, "automatic-speech-recognition", folder)
    module = AutoModelForSpeechSeq2Seq.from_pretrained(name).eval()
    deployed = ORTModelForSpeechSeq2Seq.from_pretrained(folder, use_merged=True)
    seconds = torch.arange(16_000) / 16_000
    chirp = 0.3 * torch.sin(2 * torch.pi * 220 * seconds * (1 + seconds))
    extractor = AutoFeatureExtractor.from_pretrained(name)
    prompt = extractor(chirp.numpy(), sampling_rate=16_000, return_tensors="pt")

    session = deployed.decoder.session
    module_calls, session_calls = generate_on_both(module, deployed, session, prompt)
    # No language is given, so one more call detects it.
    assert len(module_calls) == GREEDY["max_new_tokens"] + 1
    check_transcription(name, module, deployed, chirp.numpy())
    return module, {
        "merged decoder": (folder / "decoder_model_merged.onnx", module_calls),
        "Optimum's session": (session, session_calls),
    }


def smollm2(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    export(name, "text-generation", folder)
    module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    deployed = ORTModelForCausalLM.from_pretrained(folder)
    prompt = AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")

    module_calls, session_calls = generate_on_both(module, deployed, deployed.session, prompt)
    check_chat(name, folder, module, deployed)
    return module, {
        "decoder": (folder / "model.onnx", module_calls),
        "Optimum's session": (deployed.session, session_calls),
    }


MODELS = {"t5": t5, "whisper": whisper, "smollm2": smollm2}


def matches_on_every_call(module, candidate, calls):
    try:
        report = dv.find_first_divergence(module, candidate, samples=calls)
    except Exception:  # the other comparisons are still worth seeing
        traceback.print_exc(file=sys.stdout)
        return False
    print(report)
    print(f"Compared {report.samples} of {len(calls)} calls.")
    return report.verdict == "match" and report.samples == len(calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path, help="where the export is, or is to be written")
    arguments = parser.parse_args()

    sys.path.insert(0, str(install_optimum()))
    sys.modules["kernels"] = None  # optional, and too new for that transformers if it is installed

    module, comparisons = MODELS[arguments.model](arguments.folder)
    failed = []
    for title, (candidate, calls) in comparisons.items():
        print(f"\n== {title}", flush=True)
        if not matches_on_every_call(module, candidate, calls):
            failed.append(title)
    if failed:
        sys.exit(f"No match on every call: {', '.join(failed)}")


if __name__ == "__main__":
    main()
