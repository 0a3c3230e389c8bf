"""Run random pipelines on every engine, and compare each with plain Python.

A seed gives a `Case`, which is plain data. A case becomes the text of a script, which holds its
input and what plain Python expects. Running the case is running that text, so the script that is
printed for a failure is the one that failed.

    cases.py, generating.py     what a case is, and how a seed gives one
    building.py                 what an entry of the tables below takes and gives
    steps.py, timed_steps.py    the steps; also collecting.py, inputs.py, nodes.py, terminals.py
    edits.py                    the changes that a job must take between runs
    oracle.py                   the plain Python, which never imports anabranch
    known_faults.py             the cases that are left out, and why
    scripts.py                  writes the script, with what it needs of functions.py and driver.py
    running.py, shrinking.py    run it, and make a failure small

From tests/support, `python -m pipelines simulator 0 2000` runs many seeds, and goes on after one
fails.
"""
