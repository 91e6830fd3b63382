"""NumPy's options, and its global generator."""

from __future__ import annotations

import pickle
from typing import Any

from colabguard.transfer.process_settings import Setting, Stage


def _read_options(numpy: Any) -> dict[str, Any]:
    printing = {key: value for key, value in numpy.get_printoptions().items() if key != "override_repr"}
    return {"errors": numpy.geterr(), "printing": printing}


def _write_options(numpy: Any, key: str, value: dict[str, Any]) -> None:
    (numpy.seterr if key == "errors" else numpy.set_printoptions)(**value)


def _write_state(module: Any, _: str, pickled: bytes) -> None:
    state = pickle.loads(pickled)
    if state["bit_generator"] != module.get_state(legacy=False)["bit_generator"]:
        module.set_bit_generator(getattr(module, state["bit_generator"])())
    module.set_state(state)


SETTINGS = {
    "numpy": Setting("The options of NumPy", "numpy", _read_options, _write_options),
    "numpy.random": Setting(
        "The random state of NumPy",
        "numpy.random",
        lambda module: {"": pickle.dumps(module.get_state(legacy=False))},  # as bytes, it can be compared
        _write_state,
        Stage.GENERATOR,
    ),
}
