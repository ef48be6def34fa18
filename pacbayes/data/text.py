"""Texts as token ids, by the tokenizer that a run stores. A row depends on its own text alone."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pacbayes.support.errors import PACBayesError

log = logging.getLogger(__name__)


def tokenize(texts: Sequence[str], description: Mapping[str, Any]) -> tuple[np.ndarray, int]:
    """The N×2×L ids and attention masks, and how many of the texts were cut short."""
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise PACBayesError('Reading text needs an extra: pip install ".[hf]".') from error
    tokenizer, length = Tokenizer.from_str(description["tokenizer"]), description["shape"][1]
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    rows, truncated = np.zeros((len(texts), 2, length), np.int32), 0
    for row, encoding in zip(rows, map(tokenizer.encode, texts), strict=True):
        row[:, : len(encoding)] = encoding.ids, encoding.attention_mask
        truncated += bool(encoding.overflowing)
    if truncated:
        log.warning(
            f"{truncated:,} of {len(texts):,} texts are longer than data.max_length={length} "
            "tokens. The network reads only their start."
        )
    return rows, truncated


def as_texts(rows: Any) -> list[str]:
    """One string, or a list, array or Series of them."""
    texts = [rows] if isinstance(rows, str) else list(rows)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise PACBayesError(f"Row {row} is {text!r:.60}, but this network reads strings.")
    return texts
