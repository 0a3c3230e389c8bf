"""Every worker opens the same store. Set TAKE_OVER=1 in the processes of a new release."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import FastAPI, Header, HTTPException, Query, Request

import anabranch as ab
from anabranch.examples.payments.ledger import Ledger, NotEnough

Amount = Annotated[int, Query(gt=0)]
Key = Annotated[str, Header(max_length=200)]
"""A client that gets no answer sends its request again with the same Idempotency-Key."""


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    store, take_over = os.environ.get("STORE", "state/"), bool(os.environ.get("TAKE_OVER"))
    with ab.Cluster(store, hosts=2, shared=True, take_over=take_over) as cluster:
        yield {"cluster": cluster, "ledger": ab.compile(Ledger).deploy(cluster)}


app = FastAPI(lifespan=lifespan)


@app.post("/accounts/{account}/deposits")
async def deposit(request: Request, account: str, amount: Amount, idempotency_key: Key) -> Any:
    ledger = ab.once(idempotency_key, request.state.ledger)
    return {"balance": await ledger.deposit(account, amount)}


@app.post("/accounts/{payer}/payments")
async def pay(request: Request, payer: str, to: str, amount: Amount, idempotency_key: Key) -> Any:
    ledger = ab.once(idempotency_key, request.state.ledger)
    try:
        return {"balance": await ledger.pay(payer, to, amount)}
    except NotEnough as error:
        raise HTTPException(409, str(error)) from None


@app.get("/accounts/{account}")
async def balance(request: Request, account: str) -> Any:
    return {"balance": await request.state.ledger.balance_of(account)}


@app.get("/worker")
async def worker(request: Request) -> Any:
    return {"pid": os.getpid(), "is_owner": request.state.cluster.is_owner}
