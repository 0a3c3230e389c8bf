"""A payments API in FastAPI, for several worker processes. It needs fastapi and uvicorn.

    STORE=state/ uvicorn anabranch.examples.payments.app:app --workers 4

ledger   the state. Hosts import this module, so it leaves the web framework out
app      the routes
"""
