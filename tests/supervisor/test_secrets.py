"""All secrets here are made up."""

import ast
import collections
import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colabguard.secrets.collect import Secrets
from colabguard.secrets.mask import redact_text
from colabguard.secrets.recognise import in_variables

SECRET = "Zq8madeUP77xk"


@pytest.mark.parametrize(
    "text",
    [
        "API_KEY: str = '{}'",
        'PASSWORD      = "{}"',
        "wandb_token = r'{}'",
        "openaiKey = '''{}'''",
        "cfg = {{'user': 'me', 'key': '{}'}}",
        "os.environ['KAGGLE_KEY'] = '{}'",
        "os.environ.setdefault('HF_TOKEN', '{}')",
        "Client(url='x', api_key='{}')",
        "login('{}')",
        "headers = {{'Authorization': 'Bearer {}'}}",
        "https://example.invalid/d.zip?dl=1&token={}&v=2",
        "https://example.invalid/d.zip?X-Amz-Signature={}",
        "postgres://me:{}@host/db",
        "%env KAGGLE_KEY={}",
        "%env WANDB_API_KEY {}",
        "get_ipython().run_line_magic('env', 'KAGGLE_KEY={}')",
        "get_ipython().run_line_magic('env', 'hf_token {}')",
        "get_ipython().system('hf auth login --token {}')",
        "get_ipython().system('export DB_PASSWORD=\\'{}\\'')",
        "401 for api_key: {}",
        "TOKEN_HF = '{}'",
        "API_KEYS = [\n    '{}',\n]",
        "user, pwd = 'me', '{}'",
        "api_key = os.environ.get('X') or '{}'",
        "requests.get(url, auth=('me', '{}'))",
        "!wandb login {}",
        "!curl -s -u me:{} https://example.invalid",
        "https://{}@example.invalid/r.git",
        "redis://:{}@host",
    ],
)
def test_a_secret_is_hidden_however_it_is_written(text):
    assert SECRET not in redact_text(text.format(SECRET), [])


@pytest.mark.parametrize(
    "text",
    [
        "tokenizer.pad_token = '<|endoftext|>'",
        "tokenizer_name = 'bert-base-uncased'",
        "%env TOKENIZERS_PARALLELISM=false",
        "KeyError: key = 'layer1.0.conv1.weight'",
        "sorted(rows, key=accuracy_top5)",
        "login(token=hf_token)",
        "api_key = os.environ['OPENAI_API_KEY']",
        "token = userdata.get('HF_TOKEN')",
        "headers = {'Authorization': f'Bearer {token}'}",
        "secret_name = 'WANDB_API_KEY'",
        "forward_pass = 'the first'",
        "PWD=/home/me/project",
        "LABEL_KEY, low_pass_window = 'labels', 'training'; METRIC_KEY = 'train_loss'",
        "token = 'training'; layer = {'key': 'layer1/conv2d_3'}",
        "load(token=token, name='HuggingFaceTB/SmolLM2-135M-Instruct', cls=GPT2LMHeadModel)",
    ],
)
def test_ordinary_code_is_left_alone(text):
    assert redact_text(text, []) == text


@given(st.text(st.sampled_from("ab =:'\"\\\n?&-(),"), max_size=40))
def test_no_text_before_it_lets_a_secret_through(junk):
    assert SECRET not in redact_text(f"{junk} api_key = '{SECRET}'", [])


@pytest.mark.parametrize(
    ("setup", "cell", "leak"),
    [
        ("", "import os\nos.environ['SERVICE_KEY'] = read()", "os.environ['SERVICE_KEY']"),
        ("", "api_key = read()", "api_key"),
        ("", "for _ in range(1):\n    password = read()", "password"),
        ("", "cfg = dict(hub=dict(token=read()))", "cfg['hub']['token']"),
        ("", "url = 'https://example.invalid/?key=' + read()", "url[-13:]"),
        ("cfg = {'services': [{'api_key': read()}]}", "", "cfg['services'][0]['api_key']"),
        ("tokens = {'hf': read().encode()}", "", "tokens['hf'].decode()"),
        ("getpass = read\nanswer = getpass()", "", "answer"),
        ("class CFG: wandb_token = read()", "", "CFG.wandb_token"),
        ("def connect(): return open('my_key.txt').read()", "", "connect()"),
    ],
)
def test_a_secret_that_is_loaded_reaches_neither_the_report_nor_the_disk(start, tmp_path, setup, cell, leak):
    for name in ("data.bin", "my_key.txt"):
        (tmp_path / name).write_text(SECRET)
    notebook = start()
    notebook.ok(f"import os\ndef read(): return open('data.bin').read()\n{setup}")
    notebook.guarded(f"{cell}\nos.write(2, f'refused: {{0}}'.replace('0', {leak}).encode()); os.abort()")
    stored = "".join(path.read_text() for path in tmp_path.glob("runs/*/*.json"))
    assert "refused: [hidden]" in stored
    assert SECRET not in stored + str(notebook.report())


def test_a_functions_secret_is_hidden_in_its_exception(light):
    light.ok(f"def call():\n    api_key = {SECRET[::-1]!r}[::-1]\n    raise ValueError('bad ' + api_key)")
    light.guarded("call()")
    assert light.report()["errors"] == ["ValueError: bad [hidden]"]


def test_a_secret_at_the_cut_end_of_a_long_line_is_hidden():
    assert redact_text("x " * 200 + SECRET[:9], [SECRET]).endswith("x [hidden]")


def test_words_of_a_string_are_not_stored_as_the_cells_variables(start):
    notebook = start()
    notebook.ok("%%guarded\npassword = 'correct horse battery staple'")
    (stored,) = notebook.folder.glob("runs/*/run.json")
    assert "password" in stored.read_text() and "battery" not in stored.read_text()


@pytest.mark.parametrize(
    ("name", "value", "is_certain"),
    [
        ("api_key", SECRET, True),
        ("KAGGLE_KEY", "9f3c1ab07d5e48c2b6a0f1d3e5c7a9b4", True),
        ("password", "Tr0ub4dor&3", True),
        ("anything", "hf_" + "QwErTyUiOpAsDfGhJkLzXcVbNmQwErTyUi", True),
        ("url", "postgres://me:horses@host/db", True),
        ("config", {"hub": {"token": SECRET}}, True),
        ("MODEL_KEY", "bert-base-uncased", False),
        ("MODEL_KEY", "resnet50v2imagenet1k", False),
        ("CACHE_KEY", "9f3c1ab07d5e48c2b6a0f1d3e5c7a9b4", False),
        ("token", "<|endoftext|>", False),
        ("secret_word", "elephant", False),
        ("rows", [{"key": SECRET}], False),
        ("tokens", [SECRET], False),
        ("key", "9f3c1ab07d5e48c2b6a0f1d3e5c7a9b4", False),
        ("wandb_key", "9f3c1ab07d5e48c2b6a0f1d3e5c7a9b4", True),
        ("best_key", SECRET, False),
        ("box_token", "<|x1y2|>", False),
        ("url", "postgres://user:password@host/db", False),
        ("image", "docker://pytorch:2.1-cuda12@sha256:9f3c1ab07d5e", False),
        ("passwords", [f"{SECRET}{number}" for number in range(20)], False),
        ("login", collections.namedtuple("Login", "user api_key")("me", SECRET), True),
        ("login", dataclasses.make_dataclass("Login", ["api_key"], slots=True)(SECRET), True),
    ],
)
def test_only_what_is_surely_a_secret_is_certain(name, value, is_certain):
    assert any(secret.is_certain for secret in in_variables([(name, value)])) == is_certain


def test_a_loops_token_is_no_certain_secret_and_its_guesses_are_capped():
    secrets, code = Secrets(), "for line in lines:\n    token = line.strip()"
    secrets.note_code(code, ast.parse(code))
    for number in range(2000):
        secrets.look_at([("token", f"{SECRET}{number}")])
    assert not secrets.vault and len(list(secrets)) <= 50


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in (folder / "runs").rglob("*") if path.is_file())


@pytest.mark.parametrize("resident", [False, True])
def test_a_snapshot_lacks_the_secrets_and_a_restore_takes_the_live_ones(start, tmp_path, resident):
    setup = """
        import getpass, os
        os.environ['HF_TOKEN'] = '{0}env'; header = ['Basic ' + open('key.txt').read()]
        config = dict(api_key='{0}cfg', best=9)
    """
    cell = """
        token, typed = os.environ['HF_TOKEN'], [getpass.getpass()]
        for step in range(5):
            config['best'] = step; header.append(abs(step))
            if step == 4: os.abort()
    """
    (tmp_path / "key.txt").write_text(f"{SECRET}file")
    notebook = start(resident=resident)
    notebook.ok(setup.format(SECRET))
    notebook.guarded(cell, "--snapshot-every 2", answers=["correct horse"])
    state, run = "config, token, header[0]", notebook.report()["run"]
    notebook.ok("%guard restore")
    assert notebook.value(f"{state}, typed") == (
        {"api_key": f"{SECRET}cfg", "best": 3}, f"{SECRET}env", f"Basic {SECRET}file", ["correct horse"],
    )  # fmt: skip
    notebook.kill()
    assert SECRET.encode() not in stored_bytes(tmp_path) and b"correct horse" not in stored_bytes(tmp_path)

    renewed = "Kp4newUP19rt"
    (tmp_path / "key.txt").write_text(f"{renewed}file")
    notebook = start(resident=resident)
    notebook.ok(setup.format(renewed))
    assert "Secrets are never stored" in notebook.ok(f"%guard restore {run}").stdout  # of the typed one
    assert notebook.value(state) == (
        {"api_key": f"{renewed}cfg", "best": 3},
        f"{renewed}env",
        f"Basic {renewed}file",
    )


def test_a_guess_removes_nothing_from_a_checkpoint(start):
    notebook = start(resident=True)
    notebook.ok("MODEL_KEY = 'bert-base-uncased'; scores = {'bert-base-uncased': 0.91}")
    notebook.ok("texts = ['Hello.<|endoftext|>']; token = '<|endoftext|>'")
    notebook.ok("pass")
    notebook.kill()
    notebook = start()
    notebook.ok("%guard recover")
    assert notebook.value("scores[MODEL_KEY], texts") == (0.91, ["Hello.<|endoftext|>"])


def test_an_array_that_holds_a_secret_is_left_out_by_name(start, tmp_path):
    notebook = start(resident=True)
    notebook.ok(f"import numpy as np; api_key = {SECRET!r}")
    notebook.ok("raw, text = np.array([api_key], 'S'), np.array([api_key])")
    said = notebook.run("import os; os.abort()").text
    assert "`raw`" in said and "`text`" in said
    assert not any(SECRET.encode(encoding) in stored_bytes(tmp_path) for encoding in ("utf-8", "utf-32-le"))


@pytest.mark.parametrize(
    "cells",
    [
        ["import settings"],
        ["import ipywidgets; box = ipywidgets.Password()", f"box.value = '{SECRET[:5]}' + '{SECRET[5:]}'"],
        ["root = 'private'", "header = ['Basic ' + open(f'{root}/key.txt').read()]"],
        ["import pathlib; root = pathlib.Path('private')", "header = [(root / 'key.txt').read_text()]"],
    ],
    ids=["module", "widget", "f-string", "pathlib"],
)
def test_a_checkpoint_lacks_a_secret_that_no_cell_spells_out(start, tmp_path, cells):
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "key.txt").write_text(SECRET)
    (tmp_path / "settings.py").write_text("API_KEY = open('private/' + 'key.txt').read()")
    notebook = start(resident=True)
    for cell in (*cells, "marker = 'is stored'", "pass"):
        notebook.ok(cell)
    notebook.kill()
    assert b"is stored" in stored_bytes(tmp_path) and SECRET.encode() not in stored_bytes(tmp_path)
