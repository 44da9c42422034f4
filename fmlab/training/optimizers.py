"""A network's optimizers. Their scheduled values and state are device tensors that stay in place, as graphs need."""

from typing import Any

import torch
from torch import Tensor, nn

from fmlab.nets import NETS
from fmlab.nets.layers import CONVOLUTIONS
from fmlab.training.muon import Muon

MUON_MOMENTUM = 0.95


def _list_hidden_matrices(net: Any) -> list[Tensor]:
    """The network's own answer, or else every matrix but those of a `stem` and of a `head`, or the last layer."""
    if hasattr(net, "list_hidden_matrices"):
        return list(net.list_hidden_matrices())
    if type(net) in NETS.values():
        kinds = (nn.Linear, *CONVOLUTIONS.values())
        named = ((name.split("."), layer) for name, layer in net.named_modules() if isinstance(layer, kinds))
        return [layer.weight for parts, layer in named if not {"stem", "head"} & set(parts)]  # type: ignore[attr-defined]
    layers = [(name, layer) for name, layer in net.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return [layer.weight for name, layer in layers[:-1] if name != "stem"]


class Optimizers:
    """Adam alone, or Muon for the hidden matrices with Adam for the rest. Set `lr` and `momentum` in place."""

    def __init__(
        self, net: nn.Module, name: str, device: torch.device, muon_dtype: torch.dtype | None, weight_decay: float = 0.0
    ) -> None:
        self.weight_decay = weight_decay
        self.matrices = [weight.detach() for weight in net.parameters() if weight.requires_grad and weight.ndim > 1]
        self.lr = torch.zeros((), device=device)
        self.momentum = torch.full((), MUON_MOMENTUM, device=device)
        candidates = _list_hidden_matrices(net) if name == "muon" else []
        hidden = dict.fromkeys(weight for weight in candidates if weight.requires_grad)
        others = [weight for weight in net.parameters() if weight.requires_grad and weight not in hidden]
        betas = (0.9, 0.999 if name == "adam" else 0.99)
        adam = torch.optim.Adam(others, self.lr, betas, fused=True, capturable=device.type == "cuda")
        adam._warned_capturable_if_run_uncaptured = True  # type: ignore[attr-defined]  # fused, so no slower uncaptured
        self.members: list[torch.optim.Optimizer] = [adam]
        if hidden:
            self.members.append(Muon(list(hidden), self.lr, self.momentum, muon_dtype))

    def step(self) -> None:
        if self.weight_decay:
            torch._foreach_mul_(self.matrices, 1 - self.lr * self.weight_decay)
        for optimizer in self.members:
            optimizer.step()

    def list_state(self) -> list[Tensor]:
        return [value for member in self.members for state in member.state.values() for value in state.values()]

    def reset_state(self) -> None:
        for tensor in self.list_state():
            tensor.zero_()

    def export_state(self) -> list[dict[int, Any]]:
        return [optimizer.state_dict()["state"] for optimizer in self.members]

    def import_state(self, stored: list[dict[int, Any]]) -> None:
        """Copy into the state that an earlier `step` has allocated."""
        self.reset_state()
        for current, stored_states in zip(self.export_state(), stored, strict=True):
            for index, state in stored_states.items():
                for name, value in state.items():
                    # Format 1 leaves layers that never get a gradient out of Muon's stacks, which then restart.
                    if index in current and current[index][name].shape == value.shape:
                        current[index][name].copy_(value)
