"""Rockchip: the RK1808 family with RKNN-Toolkit 1.x, and the later chips with RKNN-Toolkit2."""

from . import toolkit1, toolkit2
from .toolkit1.chips import TARGETS as _OLDER
from .toolkit2.chips import TARGETS as _NEWER

TARGETS = (*_OLDER, *_NEWER)
BACKENDS = (toolkit1.BACKEND, toolkit2.BACKEND)
