"""A fault of colabguard's is said and logged, and is never blamed on the cell or on the user's object."""

import os

from tests.cells import SETUP, loop

OURS = "This may be a fault of colabguard."
BREAK = "import {0} as _ours; _ours.{1} = lambda *args, **kwargs: 1 / 0; del _ours"


def break_in_child(notebook, module, name):
    """Through `exec`, or the assignment would come back to the notebook."""
    notebook.ok(f"%%guarded\nexec({BREAK.format(f'colabguard.{module}', name)!r}, {{}})")


def test_the_log_has_both_processes_and_no_secret(start, tmp_path):
    notebook = start()
    notebook.ok("%config ColabGuard.log_file = 'guard.log'\napi_key = 'k3y-8d7f6a5b4c3d2e1f'")
    notebook.ok("%%guarded\nfrom colabguard.log import log; log.error('in the child: %s', api_key)")
    logged = (tmp_path / "guard.log").read_text()
    assert "in the child: [hidden]" in logged and "the child says Ended" in logged
    assert "guard.log" in notebook.ok("%guard status").stdout

    notebook.ok("%config ColabGuard.log_file = ''")
    output = notebook.ok("%%guarded\nimport logging; logging.basicConfig(level=0); log.error('unseen')")
    assert (tmp_path / "guard.log").read_text().count(
        "the child says Ended"
    ) == 1 and "unseen" not in output.text


def test_a_log_that_cannot_be_written_is_refused(light):
    assert "ColabGuard.log_file" in light.run("%config ColabGuard.log_file = 'no/such/folder/log'").text
    light.ok("%%guarded\npass")


def test_a_setting_that_cannot_cross_is_named(start):
    notebook = start()
    notebook.ok("import numpy as np; np.set_printoptions(precision=2)")
    notebook.ok("%%guarded\nexec('import numpy; numpy.set_printoptions = None', {})")
    notebook.ok("np.set_printoptions(precision=3)")
    assert (
        "could not cross between the notebook and the guarded cell" in notebook.ok("%%guarded\nnp.pi").stderr
    )


def test_an_adapters_bug_is_not_the_objects_fault(start):
    notebook = start()
    notebook.ok("import itertools; counter = itertools.count()\n%guard status\n")
    notebook.ok("%%guarded\npass")
    break_in_child(notebook, "libraries.python.adapters", "_count_arguments")
    said = notebook.ok("%%guarded\nfresh = itertools.count()").stderr
    assert "A count could not be copied (ZeroDivisionError" in said and OURS in said


def test_an_object_that_cannot_be_compared_is_named(light):
    light.ok("""
        import array
        class Moody(array.array):
            def __reduce_ex__(self, protocol):
                if protocol == 4: raise ValueError('not now')
                return Moody, ('i', list(self))
        numbers = Moody('i', [1])
    """)
    assert "`numbers` cannot be read (ValueError: not now)" in light.ok("%%guarded\nnumbers.append(2)").stderr


def test_a_moved_name_of_torchs_is_not_called_a_missing_torch(start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import sys; sys.modules['colabguard.libraries.torch.watch.hooks'] = None"
    )
    notebook = start(
        torch=True, env={"PYTHONPATH": f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}"}
    )
    notebook.ok(SETUP)
    said = notebook.ok("%%guarded" + loop()).text
    assert "Steps, ops and NaNs of torch are not watched" in said and OURS in said
    status = notebook.ok("%guard status").stdout
    assert "could not attach to torch" in status and "not installed" not in status


def test_the_log_is_private_and_hides_a_key_from_a_file(start, tmp_path):
    (tmp_path / "key.txt").write_text(key := "q7Lw2Zr9Tk4Xv8Bn3Mc6Hd1Fs5Gj0Pa")
    notebook = start()
    notebook.ok("""
        %config ColabGuard.log_file = 'guard.log'
        def connect(text): raise ValueError('refused ' + text)
        class Client:
            def __reduce__(self): return connect, ('x ' * 132 + open('key.txt').read(),)
        client = Client()
    """)
    output = notebook.guarded("client")
    assert output.error == "CannotCross" and key[:8] not in output.text
    logged = (tmp_path / "guard.log").read_text()
    assert "refused" in logged and key[:8] not in logged
    assert (tmp_path / "guard.log").stat().st_mode & 0o077 == 0
