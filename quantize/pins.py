"""A range table as a scheme's fixed parts, and a scheme as a range table."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..irgraph.query import is_op
from .gains import FIXED, Gains, by_tensor, channel_numbers
from .grid import TensorGrid
from .network import FusedLayer, Network
from .ranges import Range, Table
from .scales import Grids
from .scheme import Scheme
from .smoothing import can_smooth
from .statistics import Statistics


class Pins:
    """What the user's table, or the model's training, has already decided. None is undecided."""

    def __init__(
        self,
        table: Table,
        network: Network,
        statistics: Statistics,
        groups: Sequence[Sequence[ir.Value]],
        raw: Collection[str],
    ) -> None:
        """The inputs that are `raw` hold bytes, and so have a step for each value."""
        self.bytes = [value for group in groups if group[0].name in raw for value in group]
        self.grids: Grids = dict.fromkeys(self.bytes, TensorGrid.over((0, 255), network.chip))
        for group in groups:
            if given := [table.ranges[str(v.name)] for v in group if v.name in table.ranges]:
                span = min(each.low for each in given), max(each.high for each in given)
                self.grids |= dict.fromkeys(group, TensorGrid.over(span, network.chip))
        alone = {group[0] for group in groups if len(group) == 1}
        for layer in network.layers:
            # A trained range follows a Clip to its ends, which rounding to that range does too.
            is_clip = is_op(layer.head, "Clip") and layer.outputs[0] in self.grids
            if is_clip and (x := layer.inputs[0]) in alone and network.readers[x] == [layer]:
                self.grids.setdefault(x, self.grids[layer.outputs[0]])
        self.leaves_any = any(group[0] not in self.grids for group in groups)
        results = [value for node in network.graph for value in node.outputs]
        self.unused = [
            str(v.name) for v in results if v.name in table.ranges and v not in self.grids
        ]
        self.floats: frozenset[FusedLayer] | None = None
        if table.floats is not None:
            named = {value.producer() for value in results if value.name in table.floats}
            self.floats = frozenset(x for x in network.layers if not named.isdisjoint(x.nodes))
            if self.floats and not network.chip.can_lift:
                raise InputError("This chip has no floats. Leave the range table's `floats` empty.")
        # A range means nothing once its tensor is equalised in another way.
        self.gains = _spread(table, network, statistics) if table.ranges or table.gains else None


def _spread(table: Table, network: Network, statistics: Statistics) -> Gains:
    """A table has the gains of the layers that make them. They pass on to later tensors."""
    channels, count = channel_numbers(network, statistics)
    gain = np.ones(count, np.float32)
    listed = {
        value: table.gains[str(value.name)] for value in channels if value.name in table.gains
    }
    smoothed = {
        value: np.array(listed.pop(value), np.float32)
        for value in list(listed)
        if can_smooth(network, value) and len(listed[value]) == len(channels[value])
    }
    for value, numbers in listed.items():
        if len(numbers) == len(channels[value]):
            gain[channels[value]] = numbers
    gain[FIXED] = 1
    for value, numbers in listed.items():
        if not np.array_equal(gain[channels[value]], np.array(numbers, np.float32)):
            raise InputError(
                f"The range table's gains for {value.name!r} do not suit this model. Leave `gains`"
                " as npuopt wrote it, or write a new table by leaving out --ranges."
            )
    return by_tensor(channels, gain) | smoothed


def table_of(scheme: Scheme, groups: Sequence[Sequence[ir.Value]], able: set[FusedLayer]) -> Table:
    """The table that gives this scheme's grids again. Tensors that share a grid have one entry."""
    grids = {str(group[0].name): scheme.grids[group[0]] for group in groups}
    layers = scheme.network.layers
    makers = [x for x in layers if x.linear or scheme.muls(x, x.outputs)]
    made = [value for layer in makers for value in layer.outputs if value in scheme.gains]
    return Table(
        {name: Range(*g.span, g.scale, g.zero_point, g.dtype) for name, g in grids.items()},
        [layer.name for layer in layers if layer in able and layer not in scheme.integer],
        {str(value.name): [float(str(x)) for x in scheme.gains[value]] for value in made},
    )
