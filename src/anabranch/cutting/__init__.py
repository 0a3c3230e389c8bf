"""Cut a Python function into pieces, so that a call can be saved between them and go on later.

A program's methods are cut where they move to another key (`programs/compiler`), and `async def`
methods at each `await` (`awaits/`). Both use these:

    source        find a function's syntax tree, and report an error at one of its lines
    flattening    take expressions apart, until each cut lies between two statements
    dataflow      find the variables that are live at a cut
    trees         small tools for syntax trees
"""
