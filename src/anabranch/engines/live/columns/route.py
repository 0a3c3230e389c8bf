"""Find how far the records of a live job's source can go in columns.

They can go in one of three ways, of which the first that fits is taken:

combined    all the way into a window, which gets a partial state for each key
mapped      through maps whose results are made of a few fields, and on as those results
filtered    through filters, after which only the lines that pass are parsed in full
"""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Literal, NamedTuple

from anabranch.columns.functions.expressions import Expression, Untranslatable
from anabranch.columns.functions.fields import WHOLE, Use, field_names, united, use_of_record
from anabranch.columns.functions.translating import translate
from anabranch.engines.live.chain import Chain
from anabranch.engines.live.stamping import AddKey, Stamp, WatchTime
from anabranch.engines.live.windowing import GridWindows
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.shortcuts import combines
from anabranch.streams import plan
from anabranch.streams.collecting.collector import ByKeyCollector
from anabranch.streams.collecting.in_columns import ColumnCollector
from anabranch.streams.planning.translated import explanation
from anabranch.streams.tasks.column_steps import translate_step
from anabranch.streams.time.carrying import takes_time_off

_OPERATIONS_FOR_A_FIELD = 5


class ColumnAction(NamedTuple):
    """One thing that a node does to each record."""

    node: NodeSpec
    kind: Literal["map", "filter", "read time", "stamp", "drop time", "key"]
    expression: Expression | None = None
    text: str = ""


class ColumnRoute:
    def __init__(self, specs: Mapping[str, NodeSpec], source: str) -> None:
        self.source, self._specs = specs[source], specs
        assert self.source.source is not None
        self.reader = self.source.source.column_reader()
        self.collector: ColumnCollector | None = None
        self._obstacle: tuple[str, str] | None = None
        self._found: list[ColumnAction] = []
        self._name = ""
        """Of the step that is being translated."""
        self.target = self._follow()
        """The node that the records or the partial states come to."""
        self.is_filtered = False
        self.actions, self.fields = self._chosen()

    @property
    def is_worthwhile(self) -> bool:
        """Making a column of parsed JSON costs about as much as a few operations on rows."""
        operations = sum(
            len(action.expression.operations) for action in self.actions if action.expression
        )
        return bool(self.collector) or operations >= _OPERATIONS_FOR_A_FIELD * len(self.fields)

    def explanation(self) -> list[str]:
        if self.actions and not self.is_worthwhile:
            return [explanation(self.source.name, False, "its steps are quicker on rows")]
        if not self.actions:
            reason = self._obstacle[1] if self._obstacle else "all of each record is used"
            return [explanation(self.source.name, False, reason)]
        lines = [explanation(f"{self.source.name}: {', '.join(self.fields) or 'no fields'}", True)]
        lines += [explanation(action.text, True) for action in self.actions if action.text]
        if self.collector:
            return [*lines, explanation(f"partial {self.target.label}", True)]
        name, obstacle = self._obstacle or ("the rest", None)
        return [*lines, explanation(name, False, obstacle)]

    # Finding the actions

    def _follow(self) -> NodeSpec:
        """Give the first node that is not wholly translated."""
        node = self.source
        while following := self._only_link(node):
            self._name = following.label
            try:
                if following.strategy.roles:
                    self.collector = _collector_of(following) if _adds_key(node) else None
                    return following
                if not self._only_link(following):
                    raise Untranslatable("its output goes to several places")
                self._add_actions(following)
            except Untranslatable as obstacle:
                self._obstacle = self._name, str(obstacle)
                return following
            node = following
        self._obstacle = node.name, "its output goes to several places"
        return node

    def _only_link(self, node: NodeSpec) -> NodeSpec | None:
        links = node.links.get("out", ())
        return self._specs[links[0][0]] if len(links) == 1 else None

    def _add_actions(self, node: NodeSpec) -> None:
        first = len(self._found)
        try:
            self._found.extend(self._actions_of(node))
        except Untranslatable:
            # The node's other steps could change what these read, between one record and the next.
            own = self._found[first:]
            self._found[first:] = takewhile(
                lambda action: not (action.expression and action.expression.changeable), own
            )
            raise

    def _actions_of(self, node: NodeSpec) -> Iterator[ColumnAction]:
        operation = node.operation
        if type(operation) is Chain and not (operation.collector or operation.limit):
            for step in operation.steps:
                self._name = step.label.text or node.label
                yield _action_of_step(node, step)
        elif type(operation) is WatchTime and operation.max_ahead is None:
            yield ColumnAction(node, "stamp")
        elif _adds_key(node):
            key, time = operation.key_and_time
            yield ColumnAction(node, "key", translate(key) if key else None)
            if time:
                yield from [
                    ColumnAction(node, "read time", translate(time)),
                    ColumnAction(node, "stamp"),
                ]
        else:
            raise Untranslatable("this kind of step takes Python's objects")

    # Choosing the way

    def _chosen(self) -> tuple[list[ColumnAction], list[str]]:
        """Give the actions to run on columns, and the fields to parse for them."""
        if self.reader is None:
            return [], []
        if (
            self.collector
            and (fields := self._fields(self._found, self.collector.use())) is not None
        ):
            return self._found, fields
        self.collector = None
        actions = list(takewhile(lambda action: not _adds_key(action.node), self._found))
        whole_nodes = [action for action in actions if action.node is not self.target]
        if whole_nodes and (fields := self._fields(whole_nodes, WHOLE)) is not None:
            self.target = self._only_link(whole_nodes[-1].node) or self.target
            return whole_nodes, fields
        actions = list(takewhile(lambda action: action.kind not in ("map", "drop time"), actions))
        while actions and actions[-1].kind != "filter":
            actions.pop()
        if not actions or (fields := self._fields(actions, {})) is None:
            return [], []
        self.target, self.is_filtered = actions[-1].node, True
        return actions, fields

    def _fields(self, actions: list[ColumnAction], use: Use) -> list[str] | None:
        for _, kind, expression, _ in reversed(actions):
            if expression and kind == "map":
                use = use_of_record(expression, use)
            elif expression:
                use = united(use_of_record(expression), use)
        fields = field_names(use)
        return None if self.reader.obstacle(fields) else fields


def _adds_key(node: NodeSpec) -> bool:
    return type(node.operation) in (AddKey, Stamp)


def _action_of_step(node: NodeSpec, step: plan.RecordStep) -> ColumnAction:
    text = step.label.text if step.label.is_shown else ""
    if takes_time_off(step):
        return ColumnAction(node, "drop time")
    if isinstance(step, plan.ReadTimeStep):
        return ColumnAction(node, "read time", translate(step.function), text)
    if not isinstance(step, plan.MapStep | plan.FilterStep):
        raise Untranslatable("this kind of step takes Python's objects")
    kind: Literal["map", "filter"] = "map" if isinstance(step, plan.MapStep) else "filter"
    return ColumnAction(node, kind, translate_step(step), text)


def _collector_of(node: NodeSpec) -> ColumnCollector:
    operation = node.operation
    if type(operation) is not GridWindows or not combines(operation, node.strategy):
        raise Untranslatable("it takes each record at the worker of its key")
    if isinstance(operation.collector, ByKeyCollector):
        raise Untranslatable("its collector has keys of its own")
    return ColumnCollector(operation.collector)
