"""A peer's side of the pipes: one line of JSON for each command, and one for each answer."""

import json
import sys


def serve(*functions):
    """Call the functions by name, until the standard input ends.

    The answers go to the file descriptor in the first argument, since peers print to the output.
    """
    by_name = {function.__name__: function for function in functions}
    with open(int(sys.argv[1]), "w") as answers:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(by_name[name](*arguments)), file=answers, flush=True)
