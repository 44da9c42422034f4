"""What a flow starts from, in place of Gaussian noise."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from fmlab.codecs import Codec
from fmlab.runtime.randomness import Purpose, derive_torch_seed, make_generator

ROWS_PER_BLOCK = 1024
OWN_DISTRIBUTION = "own"


def sample_distribution(distribution: Distribution, seed: int, rows: range) -> np.ndarray:
    """Rows of an endless table of draws. The caller's random state is left as it was."""
    first_block = rows.start // ROWS_PER_BLOCK
    blocks = []
    with torch.random.fork_rng(devices=[]):
        for block in range(first_block, (rows.stop - 1) // ROWS_PER_BLOCK + 1):
            torch.default_generator.manual_seed(derive_torch_seed(seed, Purpose.SOURCE, block))
            blocks.append(distribution.sample((ROWS_PER_BLOCK,)))
    draws = torch.cat(blocks)[rows.start - first_block * ROWS_PER_BLOCK :][: len(rows)]
    if not draws.is_cpu:
        raise ValueError(f"The parameters of source are on {draws.device}. Keep them on the CPU, where it is sampled.")
    return (draws[:, None] if draws.ndim == 1 else draws).numpy()


@dataclass(frozen=True)
class Source:
    """Examples packed by the data's own codec, `units`, and the `distribution` that they were drawn from, if any."""

    units: Codec
    train: np.ndarray
    held_out: np.ndarray
    name: str
    fingerprint: str
    distribution: Distribution | None = None

    def to_record(self) -> dict[str, Any]:
        try:
            distribution = self.distribution and describe_distribution(self.distribution)
        except ValueError:  # no code is stored
            distribution = [OWN_DISTRIBUTION]
        return {"name": self.name, "fingerprint": self.fingerprint, "distribution": distribution}

    @staticmethod
    def from_record(
        record: dict[str, Any], units: Codec, train: np.ndarray, held_out: np.ndarray, own: Distribution | None = None
    ) -> "Source":
        """A distribution of the user's own that is not given as `own` leaves only the stored draws from it."""
        stored = record["distribution"]
        distribution = own if stored in (None, [OWN_DISTRIBUTION]) else build_distribution(stored)
        return Source(units, train, held_out, record["name"], record["fingerprint"], distribution)

    def draw(self, seed: int, rows: range) -> Tensor:
        """In model space. A data set is shuffled, and repeats once it is used up."""
        if self.distribution is not None:
            packed = self.units.pack(sample_distribution(self.distribution, seed, rows))
        else:
            order = make_generator(seed, Purpose.SOURCE).permutation(len(self.train))
            packed = self.train[order[np.arange(rows.start, rows.stop) % len(order)]]
        return self.units.encode(torch.from_numpy(packed), 0.5).float()

    def compute_log_prob(self, x0: Tensor) -> Tensor:
        """In model space, per row, and differentiable. Outside the support it is -inf."""
        assert self.distribution is not None
        transform = self.units.to_transform()
        example = torch.from_numpy(sample_distribution(self.distribution, 0, range(1)))
        values = (
            transform(x0).to(example).reshape(len(x0), *self.distribution.batch_shape, *self.distribution.event_shape)
        )
        is_inside = self.distribution.support.check(values).reshape(len(x0), -1).all(1)  # type: ignore[union-attr]
        inside = torch.where(is_inside.reshape(-1, *[1] * (values.ndim - 1)), values, example.reshape(values.shape[1:]))
        log_prob = self.distribution.log_prob(inside).reshape(len(x0), -1).sum(1).masked_fill(~is_inside, -torch.inf)
        return log_prob.to(x0) + transform.log_abs_det_jacobian(x0, transform(x0))


PARAMETER_NAMES = {
    "MultivariateNormal": ["loc", "scale_tril"],
    "Categorical": ["probs"],
    "Independent": ["base_dist", "reinterpreted_batch_ndims"],
}
"""Where the constructor takes alternatives, or an attribute has another name than its argument."""


def describe_distribution(distribution: Any) -> list[Any]:
    """JSON from which `build_distribution` makes it again. Raises ValueError unless it is one of torch's own."""
    name = type(distribution).__name__
    if type(distribution) is not getattr(distributions, name, None):
        raise ValueError(f"{name} is not in torch.distributions")
    names = PARAMETER_NAMES.get(name) or list(inspect.signature(type(distribution)).parameters)[:-1]
    arguments = []
    for value in (getattr(distribution, parameter, None) for parameter in names):
        if isinstance(value, Tensor):
            arguments.append({"values": value.tolist(), "is_double": value.dtype == torch.float64})
        else:
            arguments.append(value if isinstance(value, int) else describe_distribution(value))  # type: ignore[arg-type]
    return [name, *arguments]


def build_distribution(record: Any) -> Any:
    if isinstance(record, dict):
        return torch.tensor(record["values"], dtype=torch.float64 if record["is_double"] else torch.float32)
    if isinstance(record, int):
        return record
    name, *arguments = record
    kind = getattr(distributions, name)
    if not (isinstance(kind, type) and issubclass(kind, Distribution)):
        raise ValueError(f"{name!r} is not a distribution in torch.distributions.")
    built = list(map(build_distribution, arguments))
    return kind(built[0], scale_tril=built[1]) if name == "MultivariateNormal" else kind(*built)  # type: ignore[call-arg]
