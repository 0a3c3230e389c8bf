"""Run a plan as a job that is thrown away, and bring its records to the caller."""

import contextlib
import time
from collections.abc import Callable, Generator
from typing import Any

from anabranch.base.chunks import send_in_pieces
from anabranch.base.errors import PoisonError, WorkerLostError
from anabranch.base.sizes import MB
from anabranch.engines.live.compiler import Compiler
from anabranch.flows.job import PAUSED, Job, wait_for
from anabranch.flows.runtime.outbox import Sender
from anabranch.streams.engine import Engine
from anabranch.streams.plan import Plan
from anabranch.streams.planning.stages import StageRunner
from anabranch.streams.planning.whole_plans import Query
from anabranch.streams.running import job as batch
from anabranch.vats import verbs
from anabranch.vats.containers import List
from anabranch.vats.owner import Owner
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread

_MOST_BYTES_AT_ONCE = 8 * MB


class Mailbox:
    """A vat. What is put there counts as done when the caller has taken it, and asks for more."""

    def __init__(self) -> None:
        self._parcels: List[tuple[int, bytes, Ref[Any]]] = List()
        self._handed, self._open = 0, True
        self._taker: Ref[Any] | None = None

    def watch(self, controller: Ref[Any]) -> None:
        verbs.when(controller.outcome(), self.close, self.close)

    def put(self, output: int, data: bytes) -> Promise[None] | None:
        if not self._open:
            return None
        done, resolver = verbs.promise()
        self._parcels.append((output, data, resolver))
        self._hand_over()
        return done

    def take(self) -> Promise[list[tuple[int, bytes]]]:
        """Give (output, pickled records) pairs; at the end, none."""
        self._release(self._handed)
        parcels, self._taker = verbs.promise()
        self._hand_over()
        return parcels

    def close(self, result: object = None) -> None:
        self._open = False
        self._release(len(self._parcels))
        self._hand_over()

    def _release(self, count: int) -> None:
        for _, _, resolver in self._parcels[:count]:
            resolver.resolve()
        del self._parcels[:count]
        self._handed = 0

    def _hand_over(self) -> None:
        if self._taker is not None and (len(self._parcels) or not self._open):
            parcels, size = list[tuple[int, bytes]](), 0
            for output, data, _ in self._parcels:
                if (size := size + len(data)) > _MOST_BYTES_AT_ONCE and parcels:
                    break
                parcels.append((output, data))
            self._taker.resolve(parcels)
            self._taker, self._handed = None, len(parcels)


class _ToCaller(Sender):
    """Puts records in the `Mailbox`. Output 0 is the results, and the others are side outputs."""

    mailbox: Ref[Any]

    def __init__(self, output: int) -> None:
        self._output = output

    def send(self, records: list[Any]) -> list[Promise[Any]]:
        return send_in_pieces(records, self._put)

    def _put(self, records: list[Any]) -> Promise[Any]:
        return self.mailbox.put(self._output, thread.scope.pack(records, "A result", "records"))


class LiveQuery(Query):
    """If it is bounded, the caller also writes its side outputs: whole, or not at all."""

    def __init__(
        self,
        engine: Engine,
        compiler: Compiler,
        open_cluster: Callable[[], contextlib.AbstractContextManager[Owner]],
        plan: Plan,
        inherited: Engine | None,
    ) -> None:
        self._engine, self._open_cluster = engine, open_cluster
        part = compiler.compile(plan, inherited)
        self.endless, self._senders, self._sinks = part.endless, [_ToCaller(0)], list[Any]()
        compiler.write(part, self._senders[0], plan.label, None, "caller")
        self._flow = compiler.finish(self._stand_in)

    def __str__(self) -> str:
        steps = self._flow.specs.values()
        nodes = "".join(
            f"\n    {s.name}: {s.label}, {s.strategy}" for s in steps if s.kind != "caller"
        )
        return f"a job on {self._engine}{nodes}\n "

    def explain_columns(self) -> list[str]:
        from anabranch.engines.live.columns.route import ColumnRoute
        from anabranch.streams.planning.translated import explanation

        specs, lines = self._flow.plan(), []
        for name, spec in specs.items():
            if spec.text_shortcut:
                lines += ColumnRoute(specs, name).explanation()
            elif spec.source:
                lines.append(explanation(name, False, "only JSON Lines are read in columns here"))
        return lines

    def run(self, job: StageRunner) -> Generator[list[Any], None, None]:
        start = time.perf_counter()
        outputs = [job.side_output(sink, share=True) for sink in self._sinks]
        with contextlib.ExitStack() as stack:
            cluster = stack.enter_context(self._open_cluster())
            mailbox = cluster.spawn(Mailbox)
            stack.callback(verbs.destroy, mailbox)
            for sender in self._senders:
                sender.mailbox = mailbox
            running = self._flow.deploy(cluster)
            stack.callback(running.delete)
            stack.callback(mailbox.close)
            mailbox.watch(running.controller)
            while parcels := self._wait(running, mailbox.take()):
                for output, data in parcels:
                    records = cluster.open_client().loads(data)
                    if output:
                        outputs[output - 1].write(records)
                    else:
                        yield records
            # The mailbox closes on a failure too.
            self._wait(running, running.controller.outcome())
            self._report(job, running, time.perf_counter() - start)

    def _stand_in(self, sink: Any) -> Any:
        if self.endless or isinstance(sink, Sender):
            return sink
        self._sinks.append(sink)
        self._senders.append(_ToCaller(len(self._sinks)))
        return self._senders[-1]

    def _wait(self, running: Job, promise: Promise[Any]) -> Any:
        running.watch(promise)
        try:
            return wait_for(promise, None)
        except PoisonError as error:
            raise WorkerLostError(str(error)) from None
        except Exception as error:
            error.__notes__ = [note for note in getattr(error, "__notes__", ()) if note != PAUSED]
            raise batch.TaskFailedError(error) from None

    def _report(self, job: StageRunner, running: Job, seconds: float) -> None:
        nodes, steps = running.status().nodes, self._flow.specs.values()
        rows_in = sum(nodes[step.name].records_in for step in steps if step.source)
        rows_out = sum(nodes[step.name].records_in for step in steps if step.kind == "caller")
        job.report_query(
            str(self._engine), str(self), rows_in=rows_in, rows_out=rows_out, seconds=seconds
        )
