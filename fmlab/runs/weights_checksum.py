"""Detects any in-place change to a network's weights, without copying them from the device."""

import hashlib
from functools import cache

import torch
from torch import Tensor, nn

BLOCK_SIZE = 2**20
INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def compute_weights_digest(net: nn.Module) -> str:
    content = hashlib.sha256()
    for tensor in net.state_dict().values():
        content.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return content.hexdigest()[:16]


@cache
def _get_multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (BLOCK_SIZE,), generator=generator, device="cpu") | 1).to(device)


def compute_weights_checksum(net: nn.Module) -> list[int]:
    """One random linear hash modulo 2**64 per block of each tensor's bits, with one host synchronisation.

    Version counters would be cheaper, but they miss writes through `.data` or NumPy.
    """
    sums = []
    for tensor in net.state_dict().values():
        bits = tensor.contiguous().view(-1).view(INTEGER_DTYPES.get(tensor.element_size(), torch.int64))
        sums += [(block * _get_multipliers(block.device)[: len(block)]).sum() for block in bits.split(BLOCK_SIZE)]
    return torch.stack([value.to(sums[0].device) for value in sums]).tolist() if sums else []
