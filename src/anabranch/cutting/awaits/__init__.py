"""From an `async def` to a plain function that can be entered again at any of its awaits.

`compiling` runs the passes in this order:

    reading       get the body, and refuse what cannot be cut
    labels        name each await, so that it is found again in edited code
    order         notice an edit that has put the awaits in another order
    splitting     give each await a statement of its own, and write out `for` and `with`
    variables     find what each await must save
    resuming      add the tests that lead back to an await

The function that results calls helpers through the name `TOOLS`, which its user supplies.
"""
