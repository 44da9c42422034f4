"""flow_matching's discrete example: its perceptron, path and loss, in a loop whose settings can be tuned."""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from flow_matching.loss import MixturePathGeneralizedKL
from flow_matching.path import MixtureDiscreteProbPath
from flow_matching.path.scheduler import PolynomialConvexScheduler
from torch import Tensor, nn


class Recipe(NamedTuple):
    steps: int
    batch_size: int
    lr: float
    width: int = 128
    is_masked: bool = True
    exponent: float = 1.0
    """kappa = t ** exponent."""
    decays: bool = True
    uses_cross_entropy: bool = True
    """In place of the generalized KL. The library's text example offers both."""


PUBLISHED = Recipe(30_000, 4096, 1e-3, is_masked=False, exponent=2.0, decays=False, uses_cross_entropy=False)


class Perceptron(nn.Module):
    def __init__(self, length: int, vocabulary_size: int, recipe: Recipe) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size + recipe.is_masked, recipe.width)
        widths = [length * recipe.width + 1, *[recipe.width] * 3, length * vocabulary_size]
        self.layers = nn.Sequential(*(part for sizes in pairwise(widths) for part in (nn.SiLU(), nn.Linear(*sizes))))

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        inputs = torch.cat([self.embedding(x).flatten(1), t[:, None]], dim=1)
        return self.layers(inputs).unflatten(1, (x.shape[1], -1))


def train_peer(data: Tensor, vocabulary_size: int, recipe: Recipe, seed: int = 0) -> Perceptron:
    torch.manual_seed(seed)
    net = Perceptron(data.shape[1], vocabulary_size, recipe)
    path = MixtureDiscreteProbPath(PolynomialConvexScheduler(recipe.exponent))
    compute_generalized_kl = MixturePathGeneralizedKL(path)
    optimizer = torch.optim.Adam(net.parameters(), recipe.lr, fused=True)
    for step in range(recipe.steps):
        if recipe.decays:
            optimizer.param_groups[0]["lr"] = recipe.lr * min(30 * (step + 1), recipe.steps - step) / recipe.steps
        x1 = data[torch.randint(len(data), (recipe.batch_size,))]
        x0 = torch.full_like(x1, vocabulary_size) if recipe.is_masked else torch.randint_like(x1, vocabulary_size)
        drawn = path.sample(t=torch.rand(len(x1)) * 0.999, x_0=x0, x_1=x1)
        logits = net(drawn.t, drawn.x_t)
        if recipe.uses_cross_entropy:  # an unmasked token is copied, which the perceptron need not learn
            targets = x1.masked_fill(drawn.x_t != vocabulary_size, -100) if recipe.is_masked else x1
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        else:
            padded = F.pad(logits, (0, int(recipe.is_masked)), value=-1e4)
            loss = compute_generalized_kl(logits=padded, x_1=x1, x_t=drawn.x_t, t=drawn.t)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


@torch.no_grad()
def compute_pair_distribution(net: Perceptron, size: int, recipe: Recipe, step_count: int = 64) -> Tensor:
    """(size, size): the exact distribution of the peer's samples of two tokens, without sampling."""
    if recipe.is_masked:  # in the limit of many steps, over a grid of the two jump times
        times = ((torch.arange(step_count) + 0.5) / step_count) ** (1 / recipe.exponent)
        total = torch.zeros(2, size, size)
        for first in (0, 1):
            x = torch.full((size + 1, 2), size)
            x[:, first] = torch.arange(size + 1)
            posteriors = torch.stack([net(t.expand(size + 1), x).softmax(2) for t in times])
            marginals = posteriors[:, size, first]
            earlier = (marginals.cumsum(0) - marginals / 2) / step_count**2
            total[first] = torch.einsum("ta,tab->ab", earlier, posteriors[:, :size, 1 - first])
        return total[0] + total[1].T
    states = torch.cartesian_prod(torch.arange(size), torch.arange(size))
    distribution = torch.full((size, size), 1 / size**2)
    for step in range(step_count):  # the transition matrix of MixtureDiscreteEulerSolver
        t = torch.tensor(step / step_count)
        rate = recipe.exponent * t ** (recipe.exponent - 1) / (1 - t**recipe.exponent)
        stay = torch.exp(-rate / step_count) * (step < step_count - 1)
        moves = torch.lerp(net(t.expand(len(states)), states).softmax(2), F.one_hot(states).float(), stay)
        distribution = (distribution.reshape(-1, 1) * moves[:, 0]).T @ moves[:, 1]
    return distribution
