"""Run a vat's `async def` methods. Between two turns, a method that waits is only data.

Python never runs the coroutine that calling one gives. We take its function and its arguments, and
run the form that `anabranch.cutting.awaits` makes, which can be entered at any await.

    functions     name a function for the store, find it again, and compile it
    tools         what the compiled code calls
    frames        a call's variables, and their pickle
    sharing       find what the variables share with the vat's state
    waiting       save the methods that wait
    running       start a method, go on with it, hold it or cancel it
"""
