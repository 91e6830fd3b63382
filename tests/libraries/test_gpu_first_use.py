"""What a user meets first on a real GPU, on the simulated one."""

import psutil
import pytest

from tests import devices
from tests.cells import SEGFAULT


@pytest.fixture
def cached(start, tmp_path):
    """A notebook on a device of 64 MB with a caching allocator."""
    notebook = start(
        torch=True, env=devices.environment(tmp_path / "device", 64) | {"SIMULATED_GPU_CACHE": "1"}
    )
    notebook.ok(devices.opening("sim") + "def take(megabytes): return torch.ones(megabytes << 18, device=D)")
    return notebook


@pytest.mark.parametrize("cell", ["%%guarded\nx.sum()", "%%guarded\npass", "%guard all"])
def test_after_an_assert_in_a_plain_cell_two_lines_say_to_restart(cached, cell):
    cached.ok("x = take(2)")
    assert cached.run("x[torch.tensor([1 << 30], device=D)].tolist()").error == "RuntimeError"
    lines = cached.run(cell).text.strip().splitlines()
    assert len(lines) == 2 and "Restart the session" in lines[1], lines


def test_the_cache_of_a_plain_cell_is_handed_back(cached):
    cached.ok("take(50).sum().item()")
    assert cached.guarded("print(int(take(50)[0]))").stdout == "1\n"


@pytest.mark.parametrize("cell", ["print(int(take(50)[0]))", "print(int(weights[0]))"])
def test_a_tensor_that_pins_a_warmed_up_segment_is_offloaded(cached, cell):
    cached.ok(
        "take(60); weights, unsent = take(20), take(2) * 7"
        if "weights" in cell
        else "take(60); unsent = take(2) * 7"
    )
    assert cached.guarded(cell).stdout == "1\n"
    assert cached.value("unsent.unique().tolist()") == [7]


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_why_traces_an_optimizer_in_little_more_memory_than_training_takes(start, tmp_path, kind):
    (tmp_path / "cache").mkdir()  # which a replay writes for real
    notebook = start(torch=True, env={"TRITON_CACHE_DIR": str(tmp_path / "cache")})
    notebook.ok(f"""
        import resource, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(24)))
        opt = torch.optim.AdamW(model.parameters(), {kind}=True)
        def note_peak(*_):
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=open('cache/peaks', 'a'))
        opt.register_step_post_hook(note_peak)
    """)
    cell = """
        for step in range(4):
            opt.zero_grad()
            (model(torch.ones(1, 1024)).abs() * (step != 2)).sqrt().sum().backward()
            opt.step()
    """
    notebook.guarded(cell, "--nan stop")
    training = notebook.value("list(map(int, open('cache/peaks')))")
    notebook.ok("%guard why")
    assert "sqrt" in notebook.report()["origin"]["source"]
    replay = notebook.value("list(map(int, open('cache/peaks')))")[len(training) :]
    assert max(replay) <= 1.3 * max(training)


def test_why_repeats_no_matmul_on_the_cpu(gpu):
    gpu.ok("w = torch.ones(512, 512, device=D, dtype=torch.half); target = torch.full((512,), 999, device=D)")
    gpu.ok("""
        from torch.utils._python_dispatch import TorchDispatchMode
        class NoCpuMatmul(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                if op is torch.ops.aten.mm.default and args[0].is_cpu: __import__('os').abort()
                return op(*args, **kwargs or {})
    """)
    gpu.guarded("""
        with NoCpuMatmul():
            for step in range(2):
                logits = (w @ w).float().requires_grad_()
                torch.nn.functional.cross_entropy(logits, target * step).backward()
    """)
    assert "Target 999 is out of bounds" in gpu.ok("%guard why").text


def test_a_replay_that_times_out_is_not_called_a_success(light):
    cell = f"import os, signal\nif os.path.exists('slow'): signal.pause()\nopen('slow', 'w'); {SEGFAULT}"
    light.guarded(cell, "--step-timeout 0.5")
    said = light.ok("%guard why").text
    assert "ran out of time" in said and "did not happen again" not in said


MOUNT = """
import os, subprocess
os.makedirs('opt/google/drive'); open('opt/google/drive/drive', 'w').write('echo $$ >daemon; sleep 600')
subprocess.run(['setsid', 'bash', '-c', '(sh opt/google/drive/drive | sh -c "echo \\$\\$ >filter; cat") &'])
while not all(os.path.exists(name) and os.path.getsize(name) for name in ('daemon', 'filter')): pass
"""


def test_a_stand_in_for_drive_outlives_every_child(start):
    notebook = start(resident=True)
    notebook.ok(MOUNT)
    daemon, beside = (
        psutil.Process(int((notebook.folder / name).read_text())) for name in ("daemon", "filter")
    )
    try:
        notebook.run(SEGFAULT)
        notebook.ok("%guard reset")
        notebook.ok("%guard off")
        assert psutil.STATUS_ZOMBIE not in (daemon.status(), beside.status())
    finally:
        for sleeper in daemon.children():
            sleeper.kill()


def test_with_several_gpus_no_subprocess_blocks_even_without_torch(start):
    notebook, echo = start(resident=True), "import os; os.system('echo $CUDA_LAUNCH_BLOCKING');"
    assert notebook.ok(f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'\n{echo}").stdout == "1\n"
    assert notebook.ok(f"os.environ['CUDA_VISIBLE_DEVICES'] = '0,1'\n{echo}").stdout == "0\n"
    for_all_gpus = start(resident=True).ok(echo).stdout
    assert notebook.ok(f"del os.environ['CUDA_VISIBLE_DEVICES']\n{echo}").stdout == for_all_gpus
    assert start(resident=True, env={"CUDA_VISIBLE_DEVICES": "0,1"}).ok(echo).stdout == "0\n"


def test_jax_preallocates_in_no_child_unless_asked(start):
    notebook, name = start(), "XLA_PYTHON_CLIENT_PREALLOCATE"
    cell = f"import os; print(os.environ['{name}'])"
    assert notebook.guarded(cell).stdout == "0\n"
    assert notebook.value(f"os.environ.get('{name}')") is None
    notebook.ok(f"os.environ['{name}'] = 'true'")
    assert notebook.guarded(cell).stdout == "true\n"


def test_a_snapshot_lacks_what_a_scaler_lends_a_fused_optimizer(nb):
    nb.ok("""
        import torch
        model = torch.nn.Linear(2, 1); opt = torch.optim.Adam(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler('cpu')
        def step(): scaler.scale(model(torch.ones(2)).sum()).backward(); scaler.step(opt); scaler.update()
    """)
    nb.guarded(f"step(); step(); step(); {SEGFAULT}", "--snapshot-every 1")
    nb.ok("%guard restore")
    assert nb.value("len(opt.state), hasattr(opt, 'grad_scale'), hasattr(opt, 'found_inf')") == (
        2,
        False,
        False,
    )


def test_the_replicas_of_data_parallel_are_not_checked(gpu):
    gpu.ok("""
        layer = torch.nn.BatchNorm1d(2).to(D); opt = torch.optim.SGD(layer.parameters(), 0.1)
        def replica():
            copy = layer._replicate_for_data_parallel()
            copy.weight, copy.bias = layer.weight * 1, layer.bias * 1
            return copy
    """)
    cell = """
        for step in range(3):
            copy = replica(); copy(torch.rand(4, 2, device=D)).sum().backward()
            copy.running_mean = copy.running_mean * torch.nan
            opt.step()
    """
    assert gpu.guarded(cell, "--nan stop").error is None
