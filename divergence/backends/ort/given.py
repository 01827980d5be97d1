"""Loads an ONNX Runtime side as the user has it: with their caches, or as their own session."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from divergence.backends.backend import failing
from divergence.backends.ort.backend import OrtBackend
from divergence.backends.ort.options_object import refuse_unreadable
from divergence.backends.ort.provider_options import reads_engine_cache
from divergence.backends.ort.providers import CPU
from divergence.backends.ort.session import Session, open_session
from divergence.backends.ort.user_session import UserSession, fallback_note
from divergence.backends.ort.worker.pool import pool
from divergence.backends.probes import check_device
from divergence.backends.side import GraphSide, Loaded
from divergence.dialect import either_setting, entries, no_optimizer
from divergence.errors import CrashError, DivergenceError, LoadError, RunError
from divergence.graph.mixed_types import mismatches
from divergence.graph.model import Model
from divergence.graph.stored_types import first_contradiction

_ABOUT_TYPES = re.compile(r"InferenceError|Type Error: Type (\(|parameter)|[Mm]ismatch between")


@dataclass(frozen=True)
class OrtSide(GraphSide):
    backend: OrtBackend
    session: Any = None  # the user's own InferenceSession, if they gave one
    notes: tuple[str, ...] = ()  # on the settings that could not be kept
    options_object: Any = None  # the SessionOptions that the backend's options were read from

    def prepare(self, other: GraphSide | None) -> list[str]:
        if self.on_device:
            settings = self.backend.settings
            pool().start_early(settings.host, settings.for_experiment(part=True).config({}))
        notes = list(self.notes)
        if self.model.repeats_names:
            notes.append(
                "Nodes share a name. ONNX Runtime refuses that, so a renamed copy was run."
            )
        # A CPU session that is compared with a device is intended, so it gets no fallback note.
        if self.session and (self.on_device or not (other and other.on_device)):
            is_vacuous = other is not None and not other.on_device and other.model is self.model
            notes.append(fallback_note(self.session, is_vacuous=is_vacuous))
        return list(filter(None, notes))

    def check_on(self, feeds: Mapping[str, Any]) -> None:
        if self.options_object is not None:
            refuse_unreadable(self.options_object, self.model, feeds)

    def load(self) -> Loaded:
        model, given, provider = self.model, self.backend.settings, self.backend.provider
        if self.session and not self.on_device:
            return Loaded(UserSession(self.session, model, CPU, None))
        try:
            # The user's session has not recorded where its nodes were placed, so a twin is built
            # with its settings. Only a session that replaces the user's may use their caches.
            settings = given.for_experiment(part=False) if self.session else given
            built = open_session(model, settings, part=False)
        except CrashError as error:  # a kernel's constructor can crash too
            return Loaded(failing(error))
        except RunError as error:
            if not self.session:
                return Loaded(failing(_diagnosable(model, self.backend, error)))
            note = (
                f"The session could not be rebuilt ({error}), so it ran in this process alone. To "
                "have it searched, pass OnnxRuntime(...) with its options and custom_op_libraries."
            )
            return Loaded(UserSession(self.session, model, provider, None), notes=(note,))
        # The user's own session may list every provider that there is, and use any of them.
        meant = [name for name, _ in given.providers] if self.session else [provider]
        left = _left_to_cpu(built, meant) if provider != CPU else ()
        if not self.session:
            return Loaded(built, left)
        own = UserSession(self.session, model, provider, built)
        return Loaded(own, left, twin_results=lambda: own.twin_results)

    def unlike_rebuilt(self) -> str:
        if reads_engine_cache(*self.backend.settings.providers[0]):
            return (
                f"{self.backend.label} gives other results from its engine cache than from a fresh "
                "engine. The cache may be of an older model: move it away and compare again."
            )
        if not self.session:
            return ""
        return (
            "Your session gives other results than a fresh one with the settings that can be read "
            "from it. It has state, or settings that the runtime does not give back: pass those to "
            "OnnxRuntime(...)."
        )


def _left_to_cpu(session: Session, providers: list[str]) -> tuple[str, ...]:
    """Return the nodes that were placed on the CPU. Raise if `providers` took no node at all."""
    if session.placement is None:
        return ()
    nodes = [each for each in session.placement if not each[1].startswith("Memcpy")]
    if not any(where in providers for where, _, _ in nodes):
        raise DivergenceError(
            f"{providers[0]} took none of the model's nodes, so this would compare the CPU "
            "with itself. Check its options and the ops and types that it supports."
        )
    return tuple(name or op_type for where, op_type, name in nodes if where == CPU)


def _diagnosable(model: Model, backend: OrtBackend, error: RunError) -> LoadError:
    """Return a LoadError if a search can explain why the model does not load; otherwise raise."""
    plain = backend.switched("no optimizer")
    with suppress(RunError):
        if plain and plain != backend:
            plain.load(model)
            found = first_contradiction(model)
            more = f"; before that, {found}" if found else ""
            return LoadError(f"{str(error).rstrip('.')} (it loads without the optimiser{more})")
    if _ABOUT_TYPES.search(str(error)):
        mixed = mismatches(model) if "bound to different types" in str(error) else []
        return LoadError(str(mixed[0] if mixed else first_contradiction(model) or error))
    raise _cannot_load(backend, error) from error


def _cannot_load(backend: OrtBackend, error: RunError) -> DivergenceError:
    libraries = either_setting("custom_op_libraries", "--custom-op-library")
    if re.search(r"provider option|EP option|The value for the key", str(error)):
        name = either_setting("provider_options", "--provider-option")
        return DivergenceError(
            f"{backend.provider} refused {name}: {str(error).rstrip('.')}. Check the "
            "name and the value against the provider's documentation."
        )
    if backend.provider != CPU:
        check_device(backend)
        return DivergenceError(
            f"{backend.provider} works, but cannot load this model: {str(error).rstrip('.')}. It "
            f"may lack an op or a type, or need {libraries}. Try "
            f"{no_optimizer()} too."
        )
    if "IR version" in str(error):
        return DivergenceError(
            f"{backend.label} cannot load the model: {str(error).rstrip('.')}. Lower the file's "
            "ir_version, which is safe unless it uses newer types, or use a newer runtime."
        )
    options, version = backend.settings.options, f" {backend.settings.version}".rstrip()
    return DivergenceError(
        f"ONNX Runtime{version} cannot load the model: {str(error).rstrip('.')}. Check it with "
        f"onnx.checker; it may need a newer runtime, another provider or {libraries}."
        + (f" Try it without {entries('session_options', options)} too." if options else "")
    )
