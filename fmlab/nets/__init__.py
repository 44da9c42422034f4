"""Networks, called as `net(t, x)`. They know nothing of flows."""

from typing import Any

from fmlab.nets.array_net import ArrayNet
from fmlab.nets.diffusers_net import DiffusersNetwork
from fmlab.nets.manifold_net import ManifoldNet
from fmlab.nets.mlp import MLP
from fmlab.nets.table_net import TableNet
from fmlab.nets.transformer import Transformer
from fmlab.nets.unet import UNet

NETS: dict[str, Any] = {
    "unet": UNet,
    "mlp": MLP,
    "array": ArrayNet,
    "table": TableNet,
    "transformer": Transformer,
    "manifold": ManifoldNet,
    "diffusers": DiffusersNetwork,
}
"""The networks that a run can rebuild, by the `type` in its settings."""

__all__ = ["NETS", "ArrayNet", "DiffusersNetwork", "MLP", "ManifoldNet", "TableNet", "Transformer", "UNet"]
