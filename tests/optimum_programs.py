"""transformers against Optimum as two programs: healthy, and with a fault at each stage.

`optimum_steps.py` calls these, in the process that has Optimum.
"""

from contextlib import contextmanager
from functools import partial

import torch

import divergence as dv


def check(reference, candidate, sample, stage=None, cause=None, words=""):
    """Without a `stage`, the programs must match. Plain runs are the judge of whether they do."""
    assert (reference(sample) == candidate(sample)) == (stage is None)
    report = dv.find_first_divergence(reference, candidate, sample)
    print(report, end="\n\n", flush=True)
    if stage is None:
        assert (report.verdict, report.caveats) == ("match", ())
        assert len(report.calls) > 1 and all(each.agrees for each in report.calls)
        return
    (found,) = report.suspects
    assert (report.verdict, found.stage, found.cause) == ("diverged", stage, cause)
    assert words in f"{found.module} {found.op_type} {found.explanation}"


@contextmanager
def tuned_since_the_export(weight):
    saved = weight.detach().clone()
    with torch.no_grad():
        weight.copy_(saved.roll(1, 0))
        try:
            yield
        finally:
            weight.copy_(saved)


def check_chat(name, folder, module, deployed):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    def answer(model, text, max_length=None, decode=tokenizer.decode, **settings):
        prompt = tokenizer(text, return_tensors="pt", max_length=max_length, truncation=True)
        ids = model.generate(**prompt, max_new_tokens=6, do_sample=False, **settings)
        return decode(ids[0, prompt.input_ids.shape[1] :])

    text, reference = "The capital of France is", partial(answer, module)
    check(reference, partial(answer, deployed), text)
    bound = ORTModelForCausalLM.from_pretrained(folder, use_io_binding=True)
    check(reference, partial(answer, bound), text)
    check(
        reference,
        partial(answer, deployed, max_length=3),
        text,
        "inputs",
        "preprocessing",
        "truncated",
    )
    penalised = partial(answer, bound, repetition_penalty=3.0)
    check(reference, penalised, text, "between-calls", "handover", "not the top one")
    stripped = partial(answer, deployed, decode=lambda ids: tokenizer.decode(ids[:-1]))
    check(reference, stripped, text, "outputs", "postprocessing", "at its end")
    with tuned_since_the_export(module.model.layers[2].mlp.down_proj.weight):
        check(reference, partial(answer, deployed), text, "export", "weights", "layers.2.mlp")


def check_transcription(name, module, deployed, sound):
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(name)

    def transcribe(model, sound, decode=processor.decode, **settings):
        features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
        ids = model.generate(
            features, language="en", min_new_tokens=4, max_new_tokens=4, **settings
        )
        return decode(ids[0])

    reference = partial(transcribe, module)
    check(reference, partial(transcribe, deployed), sound)
    check(
        reference,
        lambda sound: transcribe(deployed, sound * 32768),
        sound,
        "inputs",
        "preprocessing",
        "gain",
    )
    second = transcribe(module, sound, decode=torch.Tensor.tolist)[1]
    suppressing = partial(transcribe, deployed, bad_words_ids=[[second]])
    check(reference, suppressing, sound, "between-calls", "handover", f"chose token {second}")
    shortened = partial(transcribe, deployed, decode=lambda ids: processor.decode(ids[1:]))
    check(reference, shortened, sound, "outputs", "postprocessing", "at its start")
    with tuned_since_the_export(module.model.encoder.layers[1].fc2.weight):
        check(reference, partial(transcribe, deployed), sound, "export", "weights", "layers.1")
