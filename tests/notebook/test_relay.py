import os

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
