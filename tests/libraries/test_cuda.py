"""Against a simulated device everywhere, and against a real one where there is one."""

import pytest
import torch

from tests.cells import SETUP, WEIGHTS, loop, names
from tests.folders import TESTS
from tests.simulated_device import ASSERT

SIMULATED = SETUP + f"import sys; sys.path.append({str(TESTS)!r})\nimport simulated_device as gpu\n"
ON_GPU = SETUP + "model.cuda(); X, labels = X.cuda(), labels.cuda()\n"


def gpu(test):
    return pytest.mark.gpu(
        pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")(test)
    )


def test_a_simulated_assert_behind_a_cublas_error(nb):
    nb.ok(SIMULATED + "labels[6, 11] = 5")
    before, child = nb.value(WEIGHTS), nb.guarded("print(os.getpid())").stdout
    output = nb.guarded(loop(loss="gpu.cross_entropy(model(x), y)"))
    report = nb.report()
    assert (output.error, report["kind"], report["cause"]) == (
        "AcceleratorError",
        "cuda",
        "label-out-of-range",
    )
    assert output.text.count("t >= 0 && t < n_classes") == 1
    assert "1,999 more GPU threads" in output.text
    assert nb.value(WEIGHTS) == before
    assert "labels[11] is 5, but there are 5 classes (0 to 4)" in nb.ok("%guard why").text
    assert nb.guarded("print(os.getpid(), model.weight.sum().item())").stdout.split()[0] != child.strip()


def test_a_simulated_abort_after_an_assert(light):
    output = light.guarded(f"import os\nos.write(2, {ASSERT.format(0) * 500!r}.encode())\nos.abort()")
    report = light.report()
    assert (report["kind"], report["signal"], report["cause"]) == ("cuda", "SIGABRT", "label-out-of-range")
    assert output.text.count("Assertion") == 1


def test_a_simulated_out_of_memory_keeps_the_work_and_the_child(nb):
    nb.ok(SETUP)
    child = nb.guarded("print(os.getpid())").stdout
    nb.guarded(
        loop("if step == 2: raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')")
    )
    assert (nb.report()["kind"], nb.report()["cause"], nb.value("step")) == (
        "exception",
        "gpu-out-of-memory",
        2,
    )
    assert nb.guarded("print(os.getpid())").stdout == child


@gpu
def test_a_cuda_model_goes_there_and_back(nb, plain):
    cell = "model.train()" + loop("x = F.dropout(x)") + "made = model(X[0]).detach()[2:]"
    state = (
        f"{WEIGHTS}, str(model.weight.device), str(made.device), made.tolist(), torch.rand(1, "
        "device='cuda').item()"
    )
    for notebook in (nb, plain):
        notebook.ok(ON_GPU + "opt = torch.optim.Adam(model.parameters(), fused=True)")
    assert nb.guarded(cell).error is None
    plain.ok(cell)
    assert nb.value(state) == plain.value(state)
    assert nb.report()["versions"]["GPU"] == torch.cuda.get_device_name()
    assert nb.guarded("print(torch.cuda.memory_allocated())").stdout == "0\n"


@gpu
def test_a_bad_label(nb, tmp_path):
    nb.ok(ON_GPU + "labels[6, 11] = 5")
    before = nb.value(WEIGHTS)
    output = nb.guarded(loop(), "--snapshot-every 2")
    report = nb.report()
    assert (report["kind"], report["cause"], report["good_steps"]) == ("cuda", "label-out-of-range", 6)
    assert output.text.count("t < n_classes") == 1
    assert (report["stack"][0]["line"], report["running"][0]["devices"][0]) == (4, "cuda:0")
    assert nb.value(WEIGHTS) == before
    assert "y[11] is 5, but there are 5 classes (0 to 4)" in nb.ok("%guard why").text
    assert "It reproduces" in nb.ok(f"%guard repro {tmp_path}").stdout
    nb.ok("%guard restore\nlabels[6, 11] = 0")
    assert nb.guarded(loop(), "--resume").stdout.startswith("step 6 loss")


@gpu
def test_a_bad_embedding_index(nb):
    nb.ok(ON_GPU + "table = nn.Embedding(10, 8).cuda()")
    nb.guarded("ids = torch.arange(64).cuda()\nmodel(table(ids)).sum().item()")
    report = nb.report()
    assert (report["kind"], report["cause"]) == ("cuda", "embedding-index-out-of-range")
    assert "Embedding aten::embedding" in names(report["running"])


@gpu
def test_an_illegal_access(nb):
    nb.ok(
        ON_GPU
        + (
            "class Wild:\n    __cuda_array_interface__ = {'shape': (1 << 34,), 'typestr': '<f4', "
            "'data': (0, False), 'version': 2}"
        )
    )
    nb.guarded(
        "Wild.__cuda_array_interface__['data'] = X.data_ptr(), False\n"
        "torch.as_tensor(Wild(), device='cuda')[-99:].add_(1)",
        "--why",
    )
    report = nb.report()
    assert (report["kind"], report["cause"]) == ("cuda", "illegal-memory-access")
    assert "aten::add_" in names(report["running"])
    assert nb.guarded("print(X.sum().isfinite().item())").stdout == "True\n"


@gpu
def test_out_of_gpu_memory(nb):
    nb.ok(ON_GPU)
    output = nb.guarded(loop("if step == 2: torch.empty(1 << 40, device='cuda')"))
    assert (output.error, nb.report()["kind"], nb.report()["cause"]) == (
        "OutOfMemoryError",
        "exception",
        "gpu-out-of-memory",
    )
    assert nb.value("step, str(loss.device)") == (2, "cuda:0")


@gpu
def test_a_nan_born_in_backward_on_the_gpu(nb):
    nb.ok(ON_GPU + "gate = torch.ones(10).cuda(); gate[4] = 0")
    output = nb.guarded(loop("squared = model(x).square() * gate[step]", "squared.sqrt().mean()"), "--why")
    assert (nb.report()["good_steps"], nb.report()["origin"]["line"]) == (4, 4)
    assert "squared[0, 0] is 0" in output.text
