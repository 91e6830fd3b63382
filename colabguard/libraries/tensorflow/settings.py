"""The seed of `tf.random.set_seed`."""

from __future__ import annotations

from colabguard.libraries.tensorflow import compat
from colabguard.transfer.process_settings import Setting, Stage

SETTINGS = {
    "tensorflow seed": Setting(
        "TensorFlow's seed",
        compat.CONTEXT,
        lambda module: {"seed": compat.read_seed(module)},
        lambda module, _, seed: compat.write_seed(module, seed),
        Stage.GENERATOR,
    )
}
