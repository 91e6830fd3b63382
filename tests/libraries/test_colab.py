"""A simulated Colab."""

import os

import pytest

from tests.folders import TESTS


@pytest.fixture
def start_colab(start, tmp_path):
    """A simulated Colab: a kernel, a shell and front-end calls that come from IPython's configuration."""
    profile = tmp_path / "ipython" / "profile_default"
    profile.mkdir(parents=True)
    (profile / "ipython_config.py").write_text(
        "c.IPKernelApp.kernel_class = 'google.colab.Kernel'\n"
        "c.InteractiveShellApp.extensions = ['google.colab']\n"
        "c.InteractiveShellApp.reraise_ipython_extension_failures = True\n"
        "c.IPKernelApp.capture_fd_output = False\n"
    )
    path = os.pathsep.join(filter(None, [str(TESTS / "simulated_colab"), os.environ.get("PYTHONPATH")]))
    return lambda **options: start(**options, env={"IPYTHONDIR": str(profile.parent), "PYTHONPATH": path})


@pytest.fixture
def colab(start_colab):
    return start_colab()


@pytest.mark.parametrize("resident", [False, True], ids=["guarded", "all"])
def test_simulated_colab_requests_are_relayed(start_colab, resident):
    colab, numbers = start_colab(resident=resident), []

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
    opened = {message["content"]["data"]["state"]["_model_module"] for message in output.of_type("comm_open")}
    assert opened <= {"@jupyter-widgets/base", "@jupyter-widgets/controls"}
    assert colab.value("'anywidget' in __import__('sys').modules") is False
    assert colab.guarded("print(ask('request_auth', {}, timeout=0.1))").stdout == "None\n"


def test_a_frame_is_shown_without_the_button_that_could_not_work(colab):
    assert "<button>" in colab.ok("import pandas as pd\ndisplay(pd.DataFrame([1]))").shown("text/html")
    output = colab.guarded("display(pd.DataFrame([1]))")
    assert (output.error, output.stderr, output.of_type("error")) == (None, "", [])
    assert output.shown("text/html").endswith("</div>")


def test_a_callback_is_registered_in_the_notebook(colab):
    colab.ok("from google.colab import output\nclicks = []")
    assert colab.guarded("output.register_callback('click', lambda: clicks.append(1))").error is None
    assert colab.value("output.callbacks['click'](), clicks") == (None, [1])


def test_typed_input_reaches_a_command_and_a_password_no_report(colab):
    def front_end(output, message):
        if message["metadata"].get("colab_request_type") == "cell_update_stdin":
            colab.client.input("typed-by-hand\n")

    assert colab.guarded("!read word; echo got $word", on=front_end).stdout == "got typed-by-hand\n"
    colab.guarded("!bash -c 'read -s word; echo got $word'\n__import__('os').abort()", on=front_end)
    assert colab.report()["output"] == ["got [hidden]"]


def test_the_folder_alone_does_not_identify_a_colab_notebook(colab, start_colab):
    colab.guarded("__import__('os').abort()")
    colab.kill()
    assert "not certain" in start_colab().run("%guard report").traceback


def test_under_guard_all_the_browsers_callbacks_reach_the_child(start_colab):
    colab = start_colab(resident=True)
    shown = colab.ok("import pandas as pd\nfrom google.colab import output\ndisplay(pd.DataFrame([7]))")
    assert "<button>" in shown.shown("text/html")
    colab.client.execute("print(output.callbacks['convertToInteractive']().size)", silent=True)
    assert colab.wait_for("stream")["content"]["text"].strip() == "1"


def test_the_folder_alone_does_not_identify_a_colab_notebooks_checkpoint(start_colab):
    first = start_colab(resident=True)
    for cell in ("name = 'a'", "score = 1", "pass"):
        first.ok(cell)
    first.kill()
    second = start_colab(resident=True)
    assert "not certain" in second.run("%guard recover").traceback
    second.ok("name = 'a'")
    second.ok("%guard recover")
    assert second.value("score") == 1
