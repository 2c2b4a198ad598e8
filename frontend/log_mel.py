"""Whisper's features: 30 seconds at 16 kHz as a log-mel spectrogram."""

from __future__ import annotations

from typing import Any

import numpy as np

MEL_RATE = 16000
MEL_COLUMNS = 3000
MEL_HOP = 160
_WINDOW = 400


def _mel_filters(bands: int) -> Any:
    """Triangles of equal area on Slaney's scale, which is linear below 1 kHz (15 mels)."""
    per_mel = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(MEL_RATE / 2000) / per_mel, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * per_mel))
    low, centre, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.fft.rfftfreq(_WINDOW, 1 / MEL_RATE)
    heights = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
    return np.maximum(heights, 0) * 2 / (high - low)


def log_mel(wave: Any, bands: int) -> Any:
    """An array of [bands, 3000] for at most 30 seconds of sound, from -1 to 1."""
    whole = np.pad(wave, (0, MEL_COLUMNS * MEL_HOP - len(wave)), "constant")
    centred = np.pad(whole, _WINDOW // 2, "reflect")
    frames = centred[MEL_HOP * np.arange(MEL_COLUMNS)[:, None] + np.arange(_WINDOW)]
    power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(_mel_filters(bands) @ power.T, 1e-10))
    return ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)
