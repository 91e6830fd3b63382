"""Where the things that stored snapshots name are now.

A pickle names each class and function by its module. When one that a snapshot may name is moved or
renamed, it gets a row here. tests/stored/names.txt lists all that may be named.
"""

_PREFIX = "colabguard."

# A module that moved with its names.
_MODULES = {
    "libraries.jax.adapters": "libraries.jax",
    "libraries.jupyter.adapters": "libraries.jupyter",
    "libraries.pandas.adapters": "libraries.pandas",
    "libraries.pillow.adapters": "libraries.pillow",
    "libraries.tensorflow.adapters": "libraries.tensorflow",
    "libraries.torch.adapters": "libraries.torch.crossing.adapters",
    "libraries.torch.compiled": "libraries.torch.crossing.adapters",
    "libraries.torch.paged": "libraries.torch.crossing.paged",
    "libraries.torch.tensors": "libraries.torch.crossing.tensors",
    "libraries.tqdm.adapters": "libraries.tqdm",
    "libraries.trackers.tensorboard.adapters": "libraries.tensorboard",
    "libraries.trackers.wandb.adapters": "libraries.wandb",
    "transfer.adapters.files": "libraries.python.files",
    "transfer.adapters.jupyter": "libraries.jupyter",
    "transfer.adapters.keras": "libraries.keras.adapters",
    "transfer.adapters.numpy": "libraries.numpy.adapters",
    "transfer.adapters.paged": "libraries.torch.crossing.paged",
    "transfer.adapters.pandas": "libraries.pandas",
    "transfer.adapters.pillow": "libraries.pillow",
    "transfer.adapters.stdlib": "libraries.python.adapters",
    "transfer.adapters.tensors": "libraries.torch.crossing.tensors",
    "transfer.adapters.torch": "libraries.torch.crossing.adapters",
    "transfer.adapters.wandb": "libraries.wandb",
    "transfer.code": "transfer.adapters.code",
    "transfer.facets": "transfer.pickling.components",
    "transfer.getstate": "libraries.python.getstate",
    "transfer.instances": "transfer.adapters.instances",
    "transfer.memory": "transfer.adapters.memory",
    "transfer.reader": "transfer.pickling.reader",
}
# A name that was changed, or that went elsewhere than its module.
_NAMES = {
    "child.drawing.Draws": "model.position.DrawStates",
    "child.drawing.Randomness": "model.position.RandomState",
    "child.loops.Entry": "model.position.LoopEntry",
    "child.loops.Randomness": "model.position.RandomState",
    "transfer.adapters.files.BoardAttributes": "libraries.tensorboard.WriterAttributes",
    "transfer.adapters.jupyter.new_bar": "libraries.tqdm.new_bar",
    "transfer.adapters.torch.IdleWorkers": "libraries.torch.compat.IdleWorkers",
    "transfer.adapters.torch.LightningAttributes": "libraries.lightning.adapters.LightningAttributes",
    "transfer.adapters.torch.WRAPPER": "libraries.torch.crossing.adapters.WRAPPER",
    "transfer.adapters.torch.WrapperAttributes": "libraries.torch.crossing.adapters.WrapperAttributes",
    "transfer.adapters.torch.new_compiled": "libraries.torch.crossing.adapters.new_compiled",
    "transfer.adapters.torch.new_pretrained": "libraries.huggingface.adapters.new_pretrained",
    "transfer.facets.Class": "transfer.pickling.components.ClassOf",
    "transfer.facets.Contents": "transfer.pickling.components.CellContents",
    "transfer.reader.load_absent": "transfer.pickling.reader.load_placeholder",
}


def present_name(module: str, name: str) -> tuple[str, str]:
    """The module and the name under which to find what a pickle names."""
    if not module.startswith(_PREFIX):
        return module, name
    module = module.removeprefix(_PREFIX)
    if moved := _NAMES.get(f"{module}.{name}"):
        module, _, name = moved.rpartition(".")
        return _PREFIX + module, name
    return _PREFIX + _MODULES.get(module, module), name
