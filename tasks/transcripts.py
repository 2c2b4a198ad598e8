"""Transcripts: the tokens of a greedy decode, in which each model reads its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..report.losses import Loss
from ..report.verdict import UNKNOWN
from .base import SURE, Tallies, share, wilson
from .decoding import TOKEN_ERRORS
from .judge import revised, standard_error

Transcript = Sequence[int]


def edits(want: Transcript, got: Transcript) -> int:
    """The fewest tokens to insert, delete or replace."""
    above = list(range(len(got) + 1))
    for done, wanted in enumerate(want, 1):
        row = [done]
        for place, token in enumerate(got):
            row.append(min(row[-1] + 1, above[place + 1] + 1, above[place] + (token != wanted)))
        above = row
    return above[-1]


def unmeasured(why: str, limit: float | None) -> Loss:
    """The record of transcripts that could not be compared."""
    limit = TOKEN_ERRORS if limit is None else limit
    return Loss("transcripts", ["the text"], "the tokens", None, 0, limit, UNKNOWN, 0, why)


def token_errors(pairs: Sequence[tuple[Transcript, Transcript]], limit: float | None) -> Loss:
    """The edits for every 100 of the float model's tokens, which come first in each pair."""
    blank, tokens = unmeasured("", limit), sum(len(want) for want, _ in pairs)
    if not tokens:
        return unmeasured("the float model hears no words. Give --data that holds speech", limit)

    def rate(tallies: Tallies) -> float:
        errors, count = np.sum(tallies, axis=0)
        return float(100 * errors / max(count, 1))

    tallies = [(edits(want, got), len(want)) for want, got in pairs]
    points, spread = rate(tallies), standard_error(rate, [[each] for each in tallies])
    # A few tokens may all agree by chance.
    margin = math.hypot(SURE * spread, SURE * points / len(pairs), 100 * wilson(0, tokens)[1])
    same = share("the same transcript", np.array([not errors for errors, _ in tallies]))
    return revised(replace(blank, samples=len(pairs), figures=[same]), points, margin)
