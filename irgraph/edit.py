"""The only code that changes a graph: committing a proposal, and clearing what is dead."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from . import facts
from .builder import GraphBuilder
from .intervals import hand_on
from .names import Names, all_values, origin
from .query import Array, inner_nodes, is_constant, is_op, reads, static_shape, subgraphs, use_count
from .regions import Proposal, Region, ancestors, place_of
from .steps import mark_steps, rounding_matters


def detach(nodes: Iterable[ir.Node]) -> None:
    """Make the nodes stop counting as readers of their inputs."""
    for node in nodes:
        for each in (node, *inner_nodes(node)):
            facts.FINGERPRINT.forget(each)  # It would keep the old weights in memory.
            for index in range(len(each.inputs)):
                each.replace_input_with(index, None)


def propose(
    root: ir.Node, replacements: dict[ir.Value, ir.Value], built: GraphBuilder
) -> Proposal | None:
    """Tidy what a rule built into a proposal. None if it would change nothing."""
    fresh = set(built.nodes)
    replacements = {o: n for o, n in replacements.items() if use_count(o) and o is not n}
    taken: set[ir.Value] = set()
    for old, new in replacements.items():
        if old.is_graph_output():
            # An output keeps its name, which an input, a constant or another output cannot take.
            if new.producer() is None or new.is_graph_output() or new in taken:
                if is_op(root, "Identity") and _is_same(root.inputs[0], new):
                    return None
                new = replacements[old] = built.op("Identity", new)
                fresh.add(built.nodes[-1])
            taken.add(new)
    needed = set(ancestors(replacements.values(), lambda value: value.producer() not in fresh))
    detach(node for node in built.nodes if node not in needed)
    built.nodes = [node for node in built.nodes if node in needed]
    return Proposal(root, replacements, built.nodes, built.context) if replacements else None


def _is_same(source: ir.Value | None, new: ir.Value) -> bool:
    return source is new or (is_constant(source) and is_constant(new))


class Editor:
    """Applies proposals to one graph, keeping names, order and the interface right."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.is_sorted = True
        self._value_names = Names(value.name for value in all_values(graph))
        self._node_names = Names(node.name for node in graph.all_nodes())

    def commit(self, proposal: Proposal) -> list[ir.Value]:
        """Put the new nodes in the graph. Returns the computed tensors that lost a reader."""
        owners = [owner for old in proposal.replacements if (owner := old.producer()) is not None]
        anchor = min(owners, key=place_of)
        new = Region(proposal.nodes, list(proposal.replacements.values()))
        inputs = new.inputs()
        if any(place_of(value.producer()) > place_of(anchor) for value in inputs):
            self.is_sorted = False
        fresh = set(proposal.nodes)
        stepped = [v for old, v in proposal.replacements.items() if rounding_matters(old)]
        for old, value in proposal.replacements.items():
            self.redirect(old, value, fresh)
        for node in proposal.nodes:
            node.name = ""  # Or onnx_ir would invent one that may clash in a subgraph.
            self._name_values(node, origin(proposal.root))
        self.store(inputs, origin(proposal.root))
        self.graph.insert_after(anchor, proposal.nodes)
        for index, node in enumerate(proposal.nodes):
            facts.PLACE[node] = place_of(anchor) + (index,) * (len(proposal.nodes) > 1)
        mark_steps(proposal.nodes, stepped)
        dead = self.remove_dead(owners)
        self._name_nodes(proposal, list(dead))
        return [value for inputs in dead.values() for value in inputs if not is_constant(value)]

    def insert_before(self, anchor: ir.Node, node: ir.Node) -> None:
        """Put one new node in the graph or in a subgraph, named after the anchor."""
        assert anchor.graph is not None
        node.name = self._node_names.fresh(f"{origin(anchor)}/{node.op_type}")
        self._name_values(node, origin(anchor))
        self.store(reads(node), origin(anchor))
        anchor.graph.insert_before(anchor, node)

    def store(self, values: Iterable[ir.Value], stem: str) -> None:
        """Keep those of the values that are new constants in the graph."""
        for value in values:
            if value.const_value is not None and not value.is_initializer():
                value.name = value.name or self._value_names.fresh(f"{stem}/const")
                self.graph.register_initializer(value)

    def redirect(self, old: ir.Value, new: ir.Value, fresh: Collection[ir.Node] = ()) -> None:
        """Have whatever reads `old` read `new`, apart from the `fresh` nodes."""
        users = old.uses()
        for node, index in users:
            if node not in fresh:
                node.replace_input_with(index, new)
        if static_shape(new) is None and old.shape is not None:
            new.shape = old.shape
        new.type = new.type or old.type
        for fact in facts.INHERITED:
            if old in fact and new not in fact:
                fact[new] = fact[old]
        hand_on(old, new, [use.node for use in users])
        if new.name is None or old.is_graph_output():
            name, old.name = old.name, self._value_names.fresh(f"{old.name}/old")
            new.name = name
        if old.is_graph_output():
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
            outputs = (old.graph or self.graph).outputs
            for index, output in enumerate(outputs):
                if output is old:
                    outputs[index] = new

    def _name_values(self, node: ir.Node, stem: str) -> None:
        for value in node.outputs:
            if value.name is None:
                value.name = self._value_names.fresh(f"{stem}/{node.op_type}_out")
        for graph in subgraphs(node):
            for value in list(all_values(graph)):
                value.name = self._value_names.fresh(f"{stem}/inner")

    def _name_nodes(self, proposal: Proposal, dead: list[ir.Node]) -> None:
        """A node takes over the name of a dead one of its kind; the rest are named after them."""
        heirs = {node.op_type: node for node in dead}
        if proposal.root.op_type in heirs:
            heirs[proposal.root.op_type] = proposal.root
        main = next((n for n in dead if is_op(n, "Conv", "Gemm", "MatMul")), None)
        for node in proposal.nodes:
            heir = heirs.pop(node.op_type, None)
            parent = heir or (main if main and is_op(node, "Conv", "Gemm") else proposal.root)
            own = facts.ORIGIN[node]
            facts.ORIGIN[node] = own or origin(parent)
            if own:
                node.name = self._node_names.fresh(own)
            else:
                wanted = f"{origin(parent)}/{node.op_type}"
                node.name = heir.name if heir else self._node_names.fresh(wanted)

    def remove_dead(self, suspects: Iterable[ir.Node]) -> dict[ir.Node, list[ir.Value]]:
        """Remove those of the suspects that nothing reads, and whatever only they read.

        Returns the dead nodes, each with what it read.
        """
        dead, pending = {}, list(suspects)
        while pending:
            node = pending.pop()
            if node.graph is not self.graph or any(map(use_count, node.outputs)):
                continue
            inputs = reads(node)
            detach([node])
            self.graph.remove(node)
            dead[node] = inputs
            for value in dict.fromkeys(inputs):
                if (source := value.producer()) is not None:
                    pending.append(source)
                elif value.is_initializer() and not use_count(value):
                    del (value.graph or self.graph).initializers[value.name or ""]
        return dead

    def remove_all_dead(self) -> int:
        """Clear dead nodes and constants from the whole graph. Returns how many nodes went."""
        for name, value in list(self.graph.initializers.items()):
            if not use_count(value):
                del self.graph.initializers[name]
        return len(self.remove_dead(list(self.graph)))


class Splicer(GraphBuilder):
    """Builds straight into a model, before `anchor`, for a step that is judged only as a whole."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model.opset_imports.get("", 13))
        self.editor = Editor(model.graph)
        self.anchor: ir.Node

    def adopt(self, node: ir.Node) -> Sequence[ir.Value]:
        node.version = node.version or self.opset
        self.editor.insert_before(self.anchor, node)
        return super().adopt(node)

    def replace(self, old: ir.Value, new: ir.Value) -> ir.Value:
        """Make `old`'s readers read `new`, or a copy of it that can take an output's name."""
        is_free = new.producer() and not new.is_graph_output() and new.graph is old.graph
        if old.is_graph_output() and not is_free:
            new = self.op("Identity", new)
        self.editor.redirect(old, new)
        self.editor.store([new], origin(self.anchor))
        return new

    def set_weights(self, node: ir.Node, *weights: Array) -> None:
        """Give the node these stored inputs after its first."""
        node.resize_inputs(1 + len(weights))
        for index, data in enumerate(weights, 1):
            node.replace_input_with(index, self.constant(data))
        self.editor.store(reads(node), origin(node))

    def remove_dead(self) -> None:
        """Clear what nothing reads any more, in subgraphs too."""
        for graph in reversed(list(self.editor.graph.subgraphs())):
            Editor(graph).remove_all_dead()
        self.editor.remove_all_dead()
