"""Detects training that has diverged to a finite loss."""

from fmlab.training.batches import Batch
from fmlab.training.step import TrainStep

MAX_LOSS_RATIO = 1000.0  # to the initial loss; training can recover from a smaller spike
MAX_FINAL_LOSS_RATIO = 10.0


class DivergenceDetector:
    """Create it while `train_step` has its initial weights. `batch` is fixed, so its loss has no sampling noise."""

    def __init__(self, train_step: TrainStep, batch: Batch) -> None:
        self.train_step, self.batch = train_step, batch
        self.initial_loss = train_step.compute_ema_loss(batch)

    def has_diverged(self, training_loss: float, is_last_step: bool) -> bool:
        # A reflow starts near zero loss, where a ratio means nothing.
        limit = max(self.initial_loss, 1.0) * (MAX_FINAL_LOSS_RATIO if is_last_step else MAX_LOSS_RATIO)
        # An outlier row or a heavy-tailed weight raises the training loss alone, so the fixed batch must confirm it.
        return training_loss > limit and not self.train_step.compute_ema_loss(self.batch) <= limit
