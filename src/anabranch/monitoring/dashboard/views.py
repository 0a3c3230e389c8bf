"""The data behind each view of the dashboard."""

import contextlib
import itertools
import time
from collections import Counter
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.flows.status.report import read_jobs
from anabranch.monitoring.counts import Counts
from anabranch.operating import showing
from anabranch.operating.listing import Filter, Listing
from anabranch.operating.troubles import FAILING, error_group
from anabranch.vats.attaching import link
from anabranch.vats.service_status import read_service
from anabranch.vats.store.backups import in_todays_format
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.tables import Store

_PAGE, _GROUPS = 50, 20


class Views:
    def __init__(self, place: StorePlace) -> None:
        self._place, self._counts = place, Counts()

    def read(self, view: str, query: dict[str, str]) -> dict[str, Any]:
        """Give a view's data. Each includes the store's state, and how many vats are failing."""
        owner = self._place.owner_info()
        with in_todays_format(self._place) as place, contextlib.closing(place.open()) as database:
            store, is_running = Store(database), owner is not None
            is_frozen = is_running and place is self._place and link.is_silent(place, store)
            listing = Listing(store, is_running=is_running)
            state = "not answering" if is_frozen else "running" if is_running else "stopped"
            common = {"store": self._place.home, "state": state, "running": state == "running"}
            common |= {"time": time.time(), "failing": listing.count_failing()}
            if view == "list":
                return common | _list(listing, query)
            if view == "vat":
                return common | _vat(store, place.home, listing, query.get("id", ""), is_running)
            jobs = [job.to_dict() for job in read_jobs(store, is_running=is_running)]
            services = [
                read_service(store, *own, time.time()).to_dict() for own in store.services().items()
            ]
            ids = {f"{entry.kind} {entry.name}": entry.id for entry in listing.deployed}
            found = {"jobs": jobs, "services": services, "ids": ids, "groups": _groups(listing)}
            return (
                common | found | self._counts.of(store) | {"hosts": (owner or {}).get("hosts", [])}
            )


def _groups(listing: Listing) -> dict[str, Any]:
    deployed = [(entry.state, entry.why) for entry in listing.deployed if entry.state in FAILING]
    groups: Counter[tuple[str, str]] = Counter()
    for (state, why), count in Counter([*deployed, *listing.troubles.values()]).items():
        groups[state, error_group(why)] += count
    commonest = [
        {"state": s, "error": why, "count": n} for (s, why), n in groups.most_common(_GROUPS)
    ]
    return {"commonest": commonest, "count": len(groups)}


def _list(listing: Listing, query: dict[str, str]) -> dict[str, Any]:
    """Among the failing, a search looks at errors too. Among all, only at names."""
    search, page = query.get("search", "").replace("\0", ""), query.get("page", "")
    start = _PAGE * int(page) if page.isascii() and page.isdigit() and len(page) < 9 else 0
    if "all" in query:
        entries = listing.entries(Filter(f"*{search}*" if search else None))
        shown, total = list(itertools.islice(entries, start, start + _PAGE + 1)), None
    else:
        entries = listing.entries(Filter(failing=True, error=query.get("error") or None))
        found = [
            x for x in entries if search.lower() in f"{x.label} {x.kind} {x.state} {x.why}".lower()
        ]
        shown, total = found[start : start + _PAGE + 1], len(found)
    rows = [entry.to_dict() | {"label": entry.label} for entry in shown[:_PAGE]]
    return {"entries": rows, "start": start, "total": total, "more": len(shown) > _PAGE}


def _vat(store: Store, home: str, listing: Listing, id: str, is_running: bool) -> dict[str, Any]:
    for entry in listing.entries(Filter(id)) if id.isalnum() else ():
        members = listing.members.get(entry.vat)
        return {
            "vat": showing.details_of(store, home, entry, members, is_running)
            | {"label": entry.label}
        }
    raise UsageError("The store has no such vat. It may have been destroyed.")
