"""Whether a call continues an existing run, and from which step."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from fmlab.config.settings import Settings
from fmlab.datasets import Dataset
from fmlab.runs.records import complete_net_record, describe_net
from fmlab.runs.run import Run
from fmlab.training.loop import CHECKPOINT_SECONDS


@dataclass(frozen=True)
class ResumePoint:
    settings: Settings
    checkpoint_step: int = 0
    """0 if training starts from the initial weights."""
    is_finished: bool = False


def as_stored(request: dict[str, Any]) -> dict[str, Any]:
    """The request as run.json holds it."""
    plain = {name: describe_net(value) if isinstance(value, nn.Module) else value for name, value in request.items()}
    return dict(json.loads(json.dumps(plain)))


def _format_value(name: str, value: Any, other: Any) -> str:
    return repr(value["name"] if name == "method" and value["name"] != other["name"] else value)


def find_resume_point(
    run: Run, requested_settings: dict[str, Any], fresh: Settings, data: Dataset, checkpoint_every: int | None
) -> ResumePoint:
    """Raises ValueError if the call conflicts with the run, or would discard training whose checkpoint is lost."""
    checkpoint = run.find_newest_state("checkpoints", ["step"])
    checkpoint_step = checkpoint["step"] if checkpoint else 0
    snapshot = run.find_newest_state("snapshots", ["step"], checkpoint_step)
    current_step = snapshot["step"] if snapshot else checkpoint_step
    settings = _merge_settings(run, requested_settings, fresh, data, current_step)
    if checkpoint or current_step >= settings.steps:
        return ResumePoint(settings, checkpoint_step, (checkpoint_step or current_step) >= settings.steps)
    if run.list_checkpoint_steps() or (snapshot and _was_checkpoint_due(run, current_step, checkpoint_every)):
        usable = f" fmlab.load({str(run)!r}) opens its snapshot at step {current_step:,}." if snapshot else ""
        raise ValueError(
            f"{run} has no intact checkpoint, so training cannot resume.{usable} "
            "To train, restore a checkpoint from a backup, or pass a new run directory."
        )
    return ResumePoint(settings)


def _was_checkpoint_due(run: Run, step: int, checkpoint_every: int | None) -> bool:
    """False for a run that was killed before its first checkpoint, which starts again as after any kill."""
    earlier_seconds = [line["seconds"] for line in run.log() if line["step"] < step]
    if step >= run.settings.steps or not earlier_seconds:
        return True
    return step > checkpoint_every if checkpoint_every else earlier_seconds[-1] > CHECKPOINT_SECONDS


def _merge_settings(
    run: Run, requested_settings: dict[str, Any], fresh: Settings, data: Dataset, current_step: int
) -> Settings:
    """The stored settings, with the requested `steps`. Any other difference is an error.

    Only what one of the two calls named is compared, so a default that depends on the machine never blocks a resume.
    """
    metadata = run.metadata
    before, stored, now = run.requested_settings, as_stored(asdict(run.settings)), as_stored(asdict(fresh))
    stored_net = stored["net"]
    stored["net"], now["net"] = complete_net_record(stored_net), complete_net_record(now["net"])
    differences = []
    if data.fingerprint != metadata["data"]["fingerprint"] or (
        fresh.labels and data.classes != metadata["data"]["classes"]
    ):
        previous = f"{metadata['data']['name']} ({metadata['data']['fingerprint']})"
        differences.append(f"data: was {previous}, now {data.name} ({data.fingerprint})")
    for name in sorted(
        (before.keys() | requested_settings.keys()) - {"steps", "minutes", "modality"}
    ):  # the fingerprint covers the last
        if before.get(name) != requested_settings.get(name) and (stored[name] != now[name] or name == "labels"):
            was, is_now = (
                (before.get(name, False), requested_settings.get(name, False))
                if name == "labels"
                else (stored[name], now[name])
            )
            differences.append(
                f"{name}: was {_format_value(name, was, is_now)}, now {_format_value(name, is_now, was)}"
            )
    steps = requested_settings.get("steps", stored["steps"])
    if steps != stored["steps"] and steps <= current_step:
        differences.append(
            f"steps: was {stored['steps']}, now {steps} (it must exceed the current step, {current_step})"
        )
    if requested_settings.get("minutes", stored["minutes"]) != stored["minutes"]:
        differences.append(
            f"minutes: was {stored['minutes']}, now {requested_settings['minutes']} (to extend it, give more steps)"
        )
    if differences:
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise ValueError(f"{run} holds a run with other settings. Choose a new run, or use these again:{listed}")
    # A shortened run gets the warm-up of its new length, or its learning rate might never decay.
    warmup = min(stored["warmup"], fresh.warmup) if steps < stored["steps"] else stored["warmup"]
    return replace(Settings(**stored), steps=steps, warmup=warmup, net=stored_net)
