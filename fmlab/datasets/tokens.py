"""Token sequences as data sets."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from fmlab.codecs.tokens import Form, Tokens, list_distinct_tokens, read_sequences
from fmlab.datasets.dataset import Dataset, Split, compute_fingerprint, draw_held_out_mask, index_labels
from fmlab.nets.transformer import MAX_POSITIONS

MIN_SEQUENCES = 10
MAX_VOCABULARY_SIZE = 2**16
MAX_LOGITS = 2**26  # of one sequence
MAX_PADDED_TOKENS = 2**29  # 2 GiB as int32
MAX_FILE_BYTES = 2**30


def read_text_lines(path: Path) -> list[Any]:
    """The lines of a UTF-8 file that are not empty. In a .jsonl file each is a JSON string or a list of tokens."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {path.stat().st_size:,} bytes; the limit for text is {MAX_FILE_BYTES:,}.")
    try:
        # Not splitlines, which also splits at form feeds and Unicode separators.
        lines = [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: byte {error.start:,} is invalid. Convert it to UTF-8.") from error
    try:
        return list(map(json.loads, lines)) if path.suffix.lower() == ".jsonl" else lines
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} has a line that is not JSON: {error.doc[:60]!r}.") from error


def _fit_codec(name: str, sequences: np.ndarray | list[Any]) -> Tokens:
    if len(sequences) < MIN_SEQUENCES:
        raise ValueError(f"{name} has {len(sequences)} sequences; training needs {MIN_SEQUENCES} or more.")
    lengths = [sequences.shape[1]] if isinstance(sequences, np.ndarray) else list(map(len, sequences))
    length = max(lengths)
    if length > MAX_POSITIONS:
        raise ValueError(
            f"Sequence {lengths.index(length):,} has {length:,} tokens; the limit is {MAX_POSITIONS:,}. Split it."
        )
    if len(sequences) * length > MAX_PADDED_TOKENS:
        raise ValueError(
            f"{len(sequences):,} sequences padded to {length:,} tokens exceed the limit of {MAX_PADDED_TOKENS:,}."
        )
    form: Form = "array" if isinstance(sequences, np.ndarray) else "text" if isinstance(sequences[0], str) else "lists"
    dtype = sequences.dtype.name if isinstance(sequences, np.ndarray) else "int64"
    codec = Tokens((length,), list_distinct_tokens(sequences), form, min(lengths) < length, dtype)
    max_size = min(MAX_VOCABULARY_SIZE, MAX_LOGITS // max(length, 1))
    if not 2 <= codec.vocabulary_size <= max_size:
        raise ValueError(
            f"{name} has {len(codec.vocabulary):,} distinct tokens; at length {length:,} it needs 2 to {max_size:,}."
        )
    return codec


def build_token_dataset(name: str, data: Any, labels: Any) -> Dataset:
    """The vocabulary and the length are those of all sequences, so that every held-out one can be scored."""
    sequences = read_sequences(data)
    codec = _fit_codec(name, sequences)
    indices, classes = index_labels(labels, len(sequences))
    packed = codec.pack(sequences)
    is_held_out = draw_held_out_mask(len(packed))
    train, held_out = (Split(packed[mask], indices[mask]) for mask in (~is_held_out, is_held_out))
    fingerprint = compute_fingerprint(packed, np.frombuffer(json.dumps(codec.to_record()).encode(), np.uint8))
    note = f"Read as sequences over {len(codec.vocabulary):,} {'characters' if codec.form == 'text' else 'tokens'}"
    if codec.is_padded:
        note += f"; padding to the longest fills {(packed == codec.end_index).mean():.0%} of the positions"
    return Dataset(name, codec, train, held_out, fingerprint, classes, notes=[f"{note}."])
