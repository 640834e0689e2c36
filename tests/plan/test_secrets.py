"""Which words of a command are secret, and that only the launch gets them."""

import io
import shlex

import pytest

from scalemark.catalog import secrets
from scalemark.catalog.workloads import workload_named
from scalemark.errors import UsageError
from scalemark.launch.child import _copy
from scalemark.plan.suite import load_suite

# In parts, so that no scanner takes it for a real one.
HUB_TOKEN = "hf" + "_" + "aB3d" * 8


@pytest.fixture(autouse=True)
def no_secrets_known(monkeypatch):
    monkeypatch.setattr(secrets, "_values", set())


def workload_of(command):
    (name,) = load_suite(None, {"script": command}).resolve("cpu").workloads
    return workload_named(name)


@pytest.mark.parametrize(
    "template",
    [
        "python t.py --hub-token @@ --epochs 3",
        "python t.py --hub_token=@@",
        "python t.py --apiKey @@ --api-key=@@ --token @@ --db-pass @@",
        "env HF_TOKEN=@@ WANDB_API_KEY=@@ PGPASSWORD=@@ AWS_SECRET_ACCESS_KEY=@@ python t.py",
        "python t.py +logger.comet.api_key=@@ lr=0.1",
        "python t.py --set hub.token=@@ --set=hub.token=@@ --opts WANDB.API_KEY @@",
        "python t.py --store postgresql://me:@@@db/runs",
        "python t.py --data 's3://bucket/a?token=@@&part=2'",
        "python t.py --extra a=1,secret=@@,b=2",
        "python t.py --header 'Authorization: Bearer @@'",
        "bash -c 'HF_TOKEN=@@ python t.py --password @@; echo done'",
        "bash -lc 'export HF_TOKEN=@@&&python t.py --name \"a b\"'",
    ],
)
def test_a_secret_is_masked_whatever_its_value_and_reaches_the_launch(template):
    for value in "first-value-1", "zebra.Rotated":
        command = template.replace("@@", value)
        script = workload_of(command)
        assert script.command == template.replace("@@", "***")
        assert script.filled(1, 1, 1) == shlex.split(command)
        assert secrets.masked(script.command) == script.command
        assert secrets.hidden(f"argv: ['{value}']") == "argv: ['***']"


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (f"t --login {HUB_TOKEN} {HUB_TOKEN}", "t --login *** ***"),
        ("t --password 'two words' -v", "t --password *** -v"),
        ("env 'PASSWORD=two words' t", "env PASSWORD=*** t"),
        ("t --password 1234", "t --password ***"),
        ("t --key " + "0a1b" * 10, "t --key ***"),
        ("""t --cfg '{"api_key": "abc def", "n": 2}'""", """t --cfg '{"api_key": ***, "n": 2}'"""),
        ("""bash -c "t --token 'abc def' -v" """, "bash -c 't --token *** -v' "),
        (f"sh -c 'wandb login {'0a1b' * 10} && t'", "sh -c 'wandb login *** && t'"),
        ("t --token it's-open", "t --token ***"),
    ],
)
def test_other_spellings(command, shown):
    assert secrets.masked(command) == shown


@pytest.mark.parametrize(
    "words",
    [
        "--max-tokens 512 --tokenizer gpt2 --max_new_tokens=20 --tokens-per-batch 4096",
        "--pad-token PAD --eos_token '</s>' --mask-token=[MASK] --placeholder_token sks --token 5",
        "--use-auth-token --epochs 3 --use_auth_token True --token-file my/token",
        "--key label --sort-key length --image_key=jpg --monkey 3 --forward-pass fused",
        "--credentials conf/gcp.json --author me --secret-dir keys --passes 2",
        "--url http://localhost:8080/a@b --model sk-learn-baseline-with-a-long-name",
        "--revision 0a1b0a1b0a1b0a1b0a1b0a1b0a1b0a1b0a1b0a1b --model hf_bert_base_uncased_large",
        """-c 'python t.py --token "$HF_TOKEN"   --name "a  b"' "it's" """,
    ],
)
def test_innocent_options_stay_as_they_were_typed(words):
    assert secrets.masked(f"python t.py {words}") == f"python t.py {words}"


@pytest.mark.parametrize("script", ["python t.py --token abc123 'open", ["t", "--token", "abc123"]])
def test_a_malformed_command_is_not_repeated_with_its_secret(script):
    with pytest.raises(UsageError, match="must be a command") as raised:
        workload_of(script)
    assert "abc123" not in str(raised.value)


def test_a_message_that_was_cut_inside_a_secret_is_masked():
    workload_of("python t.py --token a-rather-long-token")
    assert secrets.hidden("refused: a-rather-lo") == "refused: ***"


def test_a_log_is_masked_however_its_bytes_arrive(monkeypatch):
    class ByteByByte(io.BytesIO):
        def read(self, size):
            return super().read(1)

    monkeypatch.setenv("WANDB_API_KEY", "from-the-environment")
    workload_of(r"python t.py --password 'back\slash-9'")
    printed = rb"['back\\slash-9']" + f"\rfrom-the-environment\n{HUB_TOKEN} ".encode()
    _copy(ByteByByte(printed + b"\xff end"), log := io.BytesIO())
    assert log.getvalue() == b"['***']\r***\n*** \xff end"
