"""Read the nightly job's step from its workflow file, as GitHub would run it."""

import re
from pathlib import Path
from types import SimpleNamespace

WORKFLOW = Path(__file__).parents[2] / ".github/workflows/nightly.yml"


class Variables(SimpleNamespace):
    """An unset repository variable is empty text."""

    def __getattr__(self, name):
        return ""


def nightly_step(event, accept=False, **variables):
    """The step's shell command, and what it adds to the environment."""
    step = WORKFLOW.read_text().partition("- name: Measure and gate\n")[2].partition("- name:")[0]
    contexts = {
        "vars": Variables(**variables),
        "inputs": SimpleNamespace(accept=accept),
        "github": SimpleNamespace(event_name=event),
    }
    environment = {
        # GitHub's && and || give one of their operands, as Python's `and` and `or` do.
        name: eval(expression.replace("&&", "and").replace("||", "or"), contexts)
        for name, expression in re.findall(r"^ +([A-Z_]+): \$\{\{ (.*) \}\}$", step, re.MULTILINE)
    }
    (command,) = re.findall(r"^ +run: (.*)$", step, re.MULTILINE)
    return command, environment
