"""Sequences of tokens, as indices into a vocabulary."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from numbers import Integral
from typing import Any, BinaryIO, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fmlab.codecs.base import Codec, as_array
from fmlab.codecs.token_pictures import draw_token_rows
from fmlab.schema import Schema

type Token = str | int
type Form = Literal["text", "array", "lists"]

ANY_TOKEN = -1.0
"""In encoded observations: unknown, but before the sequence's end. NaN may also be past the end."""
MAX_ROWS_SHOWN = 16


def read_sequences(data: Any) -> np.ndarray | list[Any]:
    """An integer array of shape (N, length), a list of strings, or a list of lists of strings or integers."""
    if isinstance(data, str | bytes) or not hasattr(data, "__iter__"):
        raise ValueError(f"Expected a list of sequences, not one {type(data).__name__}. Wrap it in a list.")
    if hasattr(data, "columns") and data.shape[1] == 1:
        data = data.iloc[:, 0]
    if hasattr(data, "shape"):
        data = as_array(data)
        if data.ndim == 2 and data.dtype.kind in "biu":
            return data
        if data.dtype.kind not in "OUT":
            raise ValueError(
                f"Tokens in an array must be integers of shape (N, length); got {data.dtype} of shape {data.shape}."
            )
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in data]
    expected = str if rows and isinstance(rows[0], str) else (list, tuple)
    for index, row in enumerate(rows):
        if not isinstance(row, expected):
            raise ValueError(f"Sequences must be all strings or all lists of tokens; sequence {index:,} is {row!r}.")
    return rows


def list_distinct_tokens(sequences: np.ndarray | list[Any]) -> list[Token]:
    """In ascending order."""
    if isinstance(sequences, np.ndarray):
        return [int(token) for token in np.unique(sequences)]
    kinds = set(map(type, chain.from_iterable(sequences)))
    for kind, convert in ((str, str), (Integral, int)):
        if all(issubclass(found, kind) for found in kinds):
            return sorted(map(convert, set(chain.from_iterable(sequences))))
    raise ValueError(f"Tokens must be all strings or all integers; got {', '.join(sorted(k.__name__ for k in kinds))}.")


@dataclass(frozen=True)
class Tokens(Codec):
    """`shape` is (length,). Shorter sequences are padded with an end token, so the flow models lengths too."""

    stored_type = "tokens"
    schema = Schema("shape vocabulary form is_padded dtype")
    modality = "tokens"
    noun = "sequences"
    draws_points = False

    vocabulary: list[Token]
    """In ascending order. The end token's index is its length."""
    form: Form
    """Of samples: a list of strings, an integer array, or a list of lists."""
    is_padded: bool
    """Whether lengths differ."""
    dtype: str = "int64"
    """Of samples in an array."""

    @property
    def end_index(self) -> int:
        return len(self.vocabulary)

    @property
    def vocabulary_size(self) -> int:
        """With the end token."""
        return len(self.vocabulary) + self.is_padded

    @property
    def packed_dtype(self) -> np.dtype[Any]:
        return np.dtype("<i4")

    @property
    def file_suffix(self) -> str:
        is_plain_text = self.form == "text" and not {"\n", "\r"} & set(self.vocabulary)
        return "npy" if self.form == "array" else "txt" if is_plain_text else "jsonl"

    @cached_property
    def _indices(self) -> dict[Token, int]:
        return {token: index for index, token in enumerate(self.vocabulary)}

    def _look_up(self, tokens: Iterable[Token]) -> np.ndarray:
        try:
            return np.fromiter(map(self._indices.__getitem__, tokens), self.packed_dtype)
        except KeyError as error:
            raise ValueError(f"The token {error.args[0]!r} does not occur in the training data.") from None

    def _check_lengths(self, lengths: np.ndarray, may_be_shorter: bool) -> None:
        is_invalid = lengths > self.shape[0] if may_be_shorter else lengths != self.shape[0]
        if is_invalid.any():
            raise ValueError(
                f"Sequence {is_invalid.argmax():,} has {lengths[is_invalid][0]:,} tokens; "
                f"this flow's have {'at most' if may_be_shorter else 'exactly'} {self.shape[0]:,}."
            )

    def pack(self, data: Any) -> np.ndarray:
        sequences = read_sequences(data)
        if isinstance(sequences, np.ndarray):
            lengths = np.full(len(sequences), sequences.shape[1])
            distinct = np.unique(sequences)
            indices = self._look_up(distinct.tolist())[np.searchsorted(distinct, sequences.ravel())]
        else:
            lengths = np.array([len(sequence) for sequence in sequences], int)
            indices = self._look_up(chain.from_iterable(sequences))
        self._check_lengths(lengths, self.is_padded)
        packed = np.full((len(sequences), *self.shape), self.end_index, self.packed_dtype)
        packed[np.arange(self.shape[0]) < lengths[:, None]] = indices
        return packed

    def encode(self, packed: Tensor, u: Tensor | float) -> Tensor:
        return packed.long()

    def make_probe_input(self, noise: Tensor) -> Tensor:
        return noise.flatten().argsort().view_as(noise) % self.vocabulary_size

    def decode(self, x: Tensor) -> Any:
        indices = as_array(x).astype(np.int64)
        if self.form == "array":
            return np.array(self.vocabulary, self.dtype)[indices]
        lengths = (indices != self.end_index).cumprod(1).sum(1)
        rows = (
            [self.vocabulary[index] for index in row[:length]] for row, length in zip(indices, lengths, strict=True)
        )
        return ["".join(map(str, row)) if self.form == "text" else row for row in rows]

    def encode_observed(self, observed: Any, mask: Any) -> Tensor:
        """One sequence or N. Without `mask` each is a prefix; with it, a template of the sample's whole length.

        `mask` is true where `observed` is known, or is the placeholder token that stands for the unknown ones.
        """
        sequences = read_sequences([observed] if _is_one_sequence(observed) else observed)
        if not len(sequences):
            raise ValueError("observed holds no sequence.")
        is_known = _find_known_tokens(sequences, mask)
        self._check_lengths(np.array([len(row) for row in is_known]), self.is_padded or mask is None)
        encoded = np.full((len(is_known), *self.shape), np.nan if mask is None else self.end_index, np.float32)
        for index, flags in enumerate(is_known):
            sequence = sequences[index % len(sequences)]
            template = encoded[index, : len(sequence)]
            template[:] = ANY_TOKEN if self.is_padded else np.nan
            template[flags] = self._look_up(token for token, flag in zip(sequence, flags, strict=True) if flag)
        return torch.from_numpy(encoded)

    def restore_observed(self, data: Any, observed: Any, mask: Any) -> Any:
        return data  # the samplers never change an observed token

    def write_file(self, data: Any, file: BinaryIO) -> None:
        if self.form == "array":
            return super().write_file(data, file)
        lines = data if self.file_suffix == "txt" else (json.dumps(row, ensure_ascii=False) for row in data)
        file.writelines(f"{line}\n".encode() for line in lines)

    def format_tokens(self, x: Tensor) -> list[list[str | None]]:
        """The text of each position: "" for the end token, and None for the mask."""
        texts = [*map(str, self.vocabulary), *[""] * self.is_padded, None]
        return [[texts[index] for index in row] for row in x.long().tolist()]

    def draw(self, data: Any, columns: int | None = None, width: int = 640) -> Image.Image:
        """The first sequences, one a line."""
        return draw_token_rows(self.format_tokens(torch.from_numpy(self.pack(data[:MAX_ROWS_SHOWN]))), width)


def _is_one_sequence(observed: Any) -> bool:
    """A list of strings is N sequences, so one sequence of string tokens needs its own list."""
    if isinstance(observed, str):
        return True
    if not isinstance(observed, Iterable):
        raise ValueError(f"observed must be a sequence or a list of sequences, not {observed!r}.")
    first = next(iter(observed), "")
    return not isinstance(first, str | Sequence) and np.ndim(first) == 0


def _find_known_tokens(sequences: np.ndarray | list[Any], mask: Any) -> list[np.ndarray]:
    """One boolean array per sample. A single sequence or a single mask serves all."""
    if mask is None or isinstance(mask, str | Integral):
        return [np.array([mask is None or token != mask for token in row], bool) for row in sequences]
    masks = [as_array(row) for row in ([mask] if _is_one_sequence(mask) else mask)]
    if not masks or len({len(sequences), len(masks)} - {1}) > 1:
        raise ValueError(f"observed has {len(sequences)} sequences and mask has {len(masks)}.")
    masks *= len(sequences) if len(masks) == 1 else 1
    for index, flags in enumerate(masks):
        length = len(sequences[index % len(sequences)])
        if flags.shape != (length,) or not np.isin(flags, (0, 1)).all():
            raise ValueError(f"mask must hold True or False for each of the {length} tokens of sequence {index}.")
    return [flags.astype(bool) for flags in masks]
