"""Print a scenario as a script that needs only anabranch, and fails as long as the fault lasts."""

import ast
import inspect
from dataclasses import fields

from random_programs import checking, interleavings, running, tasks
from random_programs import scenario as scenario_module

MODULES = scenario_module, running, tasks, interleavings, checking


def script_of(scenario):
    """The scenario comes first, and then the code that runs and judges it."""
    parts = ['"""Overlapping calls to a program. It exits with 0 if the service is right."""']
    parts += [f'VERSION_{n} = """\\\n{source}"""' for n, source in enumerate(scenario.versions)]
    parts += [scenario_function(scenario), *map(without_own_imports, MODULES)]
    parts += ['if __name__ == "__main__":\n    check(failing_scenario())\n']
    return "\n\n\n".join(parts)


def scenario_function(scenario):
    versions = ", ".join(f"VERSION_{n}" for n in range(len(scenario.versions)))
    lines = [f"versions=[{versions}],", "rounds=["]
    for steps in scenario.rounds:
        lines += ["    [", *(f"        {step!r}," for step in steps), "    ],"]
    lines.append("],")
    options = [field.name for field in fields(scenario) if field.name not in ("versions", "rounds")]
    lines += [f"{name}={getattr(scenario, name)!r}," for name in options]
    body = "".join(f"        {line}\n" for line in lines)
    return f"def failing_scenario():\n    return Scenario(\n{body}    )"


def without_own_imports(module):
    source = inspect.getsource(module)
    lines = source.splitlines()
    for node in reversed(ast.parse(source).body):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(__package__):
            del lines[node.lineno - 1 : node.end_lineno]
    return "\n".join(lines)
