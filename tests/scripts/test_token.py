"""A token in a real script's command reaches the script, and nothing else."""

import json
import sys

ECHO = """import sys
*sys.argv, _, token = sys.argv
print("logging in with", [token])
assert token == "second" + "secret22", f"{token} was refused"
exec(open("train.py").read())
"""


def test_a_run_that_failed_on_its_token_is_resumed_with_a_new_one(scripts):
    (scripts.folder / "echo.py").write_text(ECHO)
    command, out = "python echo.py --hub-token {}", scripts.folder / "out"
    for token, status in ("firstsecret11", 1), ("secondsecret22", 0):
        options = "--out", out, "--resume"
        (row,) = scripts.rows(command.format(token), *options, devices="1", status=status)
        assert row["workload"] == "script: python echo.py --hub-token ***"
        assert ("*** was refused" in row["reason"]) if status else row["samples_per_sec"]
        stored = [f"{p}\n{p.read_text()}" for p in out.rglob("*") if p.is_file()]
        everything = "\n".join([*stored, scripts.last.stdout, scripts.last.stderr])
        assert token not in everything and "logging in with ['***']" in everything
        kept = json.loads((out / "run.json").read_text())["options"]
        assert kept == {"--python": [sys.executable]}
