"""Tell the compiler how the job of the same name was laid out, if the store has one.

Some steps can be compiled in two ways, and the choice depends on whether their input is endless. A
job may gain or lose `follow=True`, so it must keep the way in which its state was made.
"""

from collections.abc import Iterable

from anabranch.flows.job import job_vat_name
from anabranch.flows.layout import Layout
from anabranch.flows.status.report import read_job_status
from anabranch.vats.owner import Owner
from anabranch.vats.references import vat_of


class History:
    def __init__(
        self,
        layouts: dict[str, Layout] | None = None,
        counts: dict[str, tuple[int, int]] | None = None,
    ) -> None:
        self.layouts = layouts or {}
        self._counts = counts or {}
        """The records into and out of each node."""

    @classmethod
    def of(cls, cluster: Owner, job: str) -> "History":
        controller = cluster.find(job_vat_name(job))
        if controller is None:
            return cls()
        layouts = cluster.ask(controller, "stored").layouts
        with cluster.reading() as store, store.database.snapshot():
            nodes = read_job_status(store, job, vat_of(controller), {}, 0).nodes.values()
        return cls(layouts, {node.name: (node.records_in, node.records_out) for node in nodes})

    def node(self, name: str, sources: Iterable[str]) -> Layout | None:
        """Give the stored node of this name, if the same sources lead to it."""
        if name in self.layouts and self._sources_of(name) == frozenset(sources):
            return self.layouts[name]
        return None

    def senders(self, names: list[str]) -> set[str]:
        """Give the nearest sources and nodes with workers, from these stored nodes upwards."""
        found = set()
        for name in names:
            layout = self.layouts[name]
            found |= {name} if layout.readers or layout.roles else self.senders(layout.before)
        return found

    def _sources_of(self, name: str) -> frozenset[str]:
        layout = self.layouts[name]
        if layout.end == "source":
            return frozenset([name])
        return frozenset().union(*map(self._sources_of, layout.before))

    def was_pushed_in_format_1(self, source: str) -> bool:
        layout = self.layouts.get(source)
        return layout is not None and layout.read_mode == "pushed" and layout.first_format == 1

    # Format 1 kept the counts of `skip` and `limit` in whichever worker sent to them.

    def skipped_in_format_1(self, name: str) -> int:
        layout = self.layouts.get(name)
        return self._counts[name][0] if layout and layout.identity is None else 0

    def passed_in_format_1(self, index: int) -> int:
        """For the job's limit of this index. Those were nodes named "chain", "chain-2" and on."""
        limits = [
            name
            for name, layout in self.layouts.items()
            if layout.identity is None and layout.kind == "chain" and layout.shape
        ]
        limits.sort(key=lambda name: (len(name), name))
        return self._counts[limits[index]][1] if index < len(limits) else 0
