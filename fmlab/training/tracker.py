"""Sends a run's log to an experiment tracker."""

from typing import Any

import numpy as np
from PIL import Image

from fmlab.runs.run import Run

SCALARS = ("loss", "held_out", "lr")


class Tracker:
    """Pass one to `train` as `watch`: `Tracker(SummaryWriter())`, `Tracker(wandb.log)`, `Tracker(mlflow.log_metrics)`.

    Args:
        target: A TensorBoard writer, which also gets the previews, or a function `(metrics, step=)`.
    """

    def __init__(self, target: Any) -> None:
        if not (hasattr(target, "add_scalar") or callable(target)):
            raise TypeError(f"target must be a TensorBoard writer or a function (metrics, step=), not {target!r}.")
        self.target = target
        self.sent: set[tuple[Any, ...]] = set()

    def _mark_sent(self, *key: Any) -> bool:
        """Whether it is new."""
        is_new = key not in self.sent
        self.sent.add(key)
        return is_new

    def __call__(self, run: Run) -> None:
        for line in run.log():
            if self._mark_sent(run.folder, line["step"]):
                self._send_scalars({name: line[name] for name in SCALARS if line[name] is not None}, line["step"])
        if not hasattr(self.target, "add_scalar"):
            return
        for path in filter(self._mark_sent, run.list_previews()):
            with Image.open(path) as picture:
                step = int(path.stem.removeprefix("step-"))
                self.target.add_image("samples", np.asarray(picture.convert("RGB")), step, dataformats="HWC")
        self.target.flush()

    def _send_scalars(self, metrics: dict[str, float], step: int) -> None:
        if not hasattr(self.target, "add_scalar"):
            self.target(metrics, step=step)
            return
        for name, value in metrics.items():
            self.target.add_scalar(name, value, step)
