import os
from pathlib import Path

import pytest


def test_input_and_getpass(light):
    output = light.guarded(
        "import getpass\nname = input('name? ')\nword = getpass.getpass('word? ')",
        answers=["Ada", "pässword"],
    )
    asked = [message["content"] for message in output.of_type("input_request")]
    assert asked == [{"prompt": "name? ", "password": False}, {"prompt": "word? ", "password": True}]
    assert light.value("name, word") == ("Ada", "pässword")
    assert light.guarded("input()").error == "StdinNotImplementedError"


def test_output_is_live(light):
    gate = light.folder / "gate"
    os.mkfifo(gate)
    output = light.guarded(
        "print('waiting')\nprint(open('gate').read())",
        on=light.when("waiting", lambda: gate.write_text("go")),
    )
    assert output.stdout == "waiting\ngo\n"


def test_a_flood_is_cut_and_its_end_is_kept(light):
    output = light.guarded(
        "import os\nfor _ in range(300): os.write(1, b'\\xff' + b'x' * 1_000_000)\nos.write(1, b'the end');"
    )
    assert output.stdout.endswith("the end")
    assert len(output.stdout) < 20_000_000
    assert "left out" in output.stderr


def test_many_lines_all_arrive(light):
    assert light.guarded("for i in range(100_000): print(i)").stdout.split() == list(map(str, range(100_000)))


def test_a_widget_made_in_the_cell_is_one_widget_throughout(light):
    output = light.guarded(
        "import ipywidgets\nslider = ipywidgets.IntSlider(1)\nseen = []\n"
        "slider.observe(lambda change: seen.append(change.new), 'value')\ndisplay(slider)\nslider.value = 2"
    )
    assert output.error is None, output.text
    (model,) = output.shown_widgets()
    assert model in [message["content"]["comm_id"] for message in output.of_type("comm_open")]
    assert output.of_type("comm_msg")[-1]["content"]["data"]["state"] == {"value": 2}
    assert not output.of_type("comm_close")
    light.tell_widget(model, {"method": "update", "state": {"value": 7}, "buffer_paths": []})
    assert light.value("slider.value, seen") == (7, [2, 7])
    update = light.guarded("slider.value = 9").of_type("comm_msg")[-1]["content"]
    assert (update["comm_id"], update["data"]["state"], light.value("seen")) == (
        model,
        {"value": 9},
        [2, 7, 9],
    )


def test_an_output_widget_captures_under_the_cells_id(light):
    output = light.guarded("import ipywidgets\nwith ipywidgets.Output(): print('inside')")
    states = [message["content"]["data"].get("state", {}) for message in output.of_type("comm_msg")]
    assert {"msg_id": output.messages[0]["parent_header"]["msg_id"]} in states


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto"])
def test_progress_bars(light, module):
    light.ok(f"from {module} import tqdm\nbar = tqdm(total=5, mininterval=0)")
    output = light.guarded("bar.update(3)\nfor _ in tqdm(range(2)): pass")
    shown = output.stderr + str([message["content"] for message in output.of_type("comm_msg")])
    assert "3/5" in shown
    assert "2/2" in shown
    assert "Stayed behind" not in output.stderr
    assert light.value("bar.n, bar.close()") == (3, None)


@pytest.fixture
def colab(start, tmp_path):
    """A simulated Colab: a kernel, a shell and front-end calls that come from IPython's configuration."""
    profile = tmp_path / "ipython" / "profile_default"
    profile.mkdir(parents=True)
    (profile / "ipython_config.py").write_text(
        "c.IPKernelApp.kernel_class = 'google.colab.Kernel'\n"
        "c.InteractiveShellApp.extensions = ['google.colab']\n"
        "c.InteractiveShellApp.reraise_ipython_extension_failures = True\n"
        "c.IPKernelApp.capture_fd_output = False\n"
    )
    path = os.pathsep.join(
        filter(None, [str(Path(__file__).with_name("simulated_colab")), os.environ.get("PYTHONPATH")])
    )
    return start(env={"IPYTHONDIR": str(profile.parent), "PYTHONPATH": path})


def test_simulated_colab_requests_are_relayed(colab):
    numbers = []

    def front_end(output, message):
        if message["msg_type"] == "colab_request":
            numbers.append(message["metadata"]["colab_msg_id"])
            data = (
                {"payload": "a-colab-secret"}
                if message["metadata"]["colab_request_type"] == "GetSecret"
                else 42
            )
            colab.client.input({"type": "colab_reply", "colab_msg_id": numbers[-1], "data": data})

    colab.ok("from google.colab import ask, output\nask('request_auth', {})", on=front_end)
    output = colab.guarded(
        "import os\nprint(ask('cell_javascript_eval', '6 * 7'), ask('request_auth', {}))\n"
        "os.write(2, ask('GetSecret', {'key': 'k'})['payload'].encode()); os.abort()",
        on=front_end,
    )
    assert output.stdout == "42 42\n"
    assert len(set(numbers)) == 4
    assert "a-colab-secret" not in str(colab.report())
    assert "Crashed with SIGABRT" in output.shown("text/html")
    assert not output.of_type("comm_open")
    assert colab.value("'anywidget' in __import__('sys').modules") is False
    assert colab.guarded("print(ask('request_auth', {}, timeout=0.1))").stdout == "None\n"
    assert "in a plain cell" in colab.guarded("output.register_callback('name', print)").traceback
