"""The effects in which an outbox writes to its sink. They run after the commit."""

from typing import Any

from anabranch.base.errors import BadRecordError, UsageError
from anabranch.base.system.log_sources import logging_as
from anabranch.connectors.blaming import is_temporary
from anabranch.connectors.diverting import diverted_entry
from anabranch.connectors.holding import Held, HoldingAppender, shape_of
from anabranch.connectors.sink import Appender
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.runtime.supply import JobCode, supply_name
from anabranch.vats.supplies import supplied


def write_to_sink(
    job: str, node: str, *batch: Any, shape: str | None = None, error_to_skip: str | None = None
) -> tuple[Any, ...]:
    """Give the next position, and why the sink must be waited for. If it has refused a record,
    also give that record's index, if known, and the entry to divert."""
    spec = sink_spec(job, node)
    if spec is None or spec.appender is None:
        return None, None
    if shape_of(spec.appender) != shape:
        raise changed_too_early(node, shape)
    try:
        with logging_as(f"sink {node!r} of job {job!r}"):
            return spec.appender.append(*batch), None
    except Exception as error:
        if is_temporary(error):
            return None, _trouble(node, error)
        is_skipping = type(error).__name__ == error_to_skip
        if isinstance(error, BadRecordError) and can_take_out(spec, is_skipping):
            return None, None, error.index, refused_entry(spec, error, None)
        raise


def publish_sink(job: str, node: str, writer: int, held: Held, shape: str) -> tuple[Any, ...]:
    """Give the next position, which is None if the sink is gone, and why it must be waited for."""
    spec = sink_spec(job, node)
    if spec is None or spec.appender is None:
        return None, None
    if not isinstance(spec.appender, HoldingAppender) or spec.appender.shape != shape:
        raise changed_too_early(node, shape)
    try:
        return spec.appender.publish(writer, held), None
    except Exception as error:
        if is_temporary(error):
            return None, _trouble(node, error)
        raise


def _trouble(node: str, error: Exception) -> str:
    return str(error) or f"the sink {node!r} is unavailable"


def changed_too_early(node: str, shape: str | None) -> UsageError:
    return UsageError(
        f"The sink {node!r} has been changed, but still has records to write as "
        f"{shape or 'the sink that it was'}.\nStart the job with the sink as it was, stop it "
        "cleanly, and then change the sink."
    )


def refused_entry(sink: NodeSpec, error: Exception, record: Any) -> dict[str, Any]:
    return diverted_entry(f"write({sink.label}) at {sink.line}", error, record)


def sink_spec(job: str, node: str) -> NodeSpec | None:
    supply: JobCode = supplied(supply_name(job))
    return supply.nodes[node].spec if node in supply.nodes else None


def can_take_out(sink: NodeSpec, is_skipping: bool) -> bool:
    """Can a record that the sink has refused be taken out of its batch, and go somewhere?"""
    can_split = getattr(type(sink.appender), "split", None) is not Appender.split
    return can_split and (is_skipping or "diverted" in sink.links)
