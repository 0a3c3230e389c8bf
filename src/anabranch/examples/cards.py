"""A card-velocity rule: flag a payment that is a card's fourth or later within a minute."""

import random
from operator import itemgetter
from typing import Annotated, Any

import typer

import anabranch as ab
from anabranch import engines, sinks

SECONDS, ALLOWED = 60, 3
TABLE = "CREATE TABLE alerts (payment bigint, card text, payments int)"


def judge(recent: list[float], payment: dict[str, Any]) -> tuple[list[float], Any]:
    recent = [t for t in recent if t > payment["t"] - SECONDS] + [payment["t"]]
    alert = {"payment": payment["id"], "card": payment["card"], "payments": len(recent)}
    return recent, alert if len(recent) > ALLOWED else None


def alerts(payments: ab.Stream[Any]) -> ab.Stream[Any]:
    """A payment is {"id", "card", "t"}, with t in seconds. They may come 10 s out of order."""
    judged = payments.stateful_map(
        itemgetter("card"),
        judge,
        initial=list,
        time=itemgetter("t"),
        lateness=10,
        idle=5,
        ttl=SECONDS,
        name="velocity",
    )
    return judged.filter(bool)


def invent(count: int) -> list[dict[str, Any]]:
    luck = random.Random(1)
    return [
        {"id": n, "card": f"card-{luck.randrange(100)}", "t": n - luck.random() * 9}
        for n in range(count)
    ]


def main(
    brokers: Annotated[str | None, typer.Option(help="Kafka, with the topic `payments`.")] = None,
    postgres: Annotated[
        str | None, typer.Option(envvar="POSTGRES_URL", help=f"A database with: {TABLE}")
    ] = None,
    store: str = "cards-state",
) -> None:
    """Flag cards that are used too fast: from Kafka to PostgreSQL, or on invented payments."""
    if brokers is None:
        found = alerts(ab.stream(invent(3000)).with_engine(engines.Live(hosts=2))).to_list()
        for alert in sorted(found, key=itemgetter("payment"))[:5]:
            print("payment {payment}: {card} has made {payments} in a minute".format(**alert))
        print(f"{len(found)} alerts")
    elif postgres is None:
        raise ab.UsageError("--brokers needs --postgres, or POSTGRES_URL.")
    else:
        payments = ab.read_kafka("payments", brokers=brokers)
        live = engines.Live(store, "cards")
        alerts(payments.with_engine(live)).write(sinks.postgres(postgres, "alerts"))
