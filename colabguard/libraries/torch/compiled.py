"""What `torch.compile` made is compiled again on the other side, with the same options."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from typing import Any

import torch

from colabguard.libraries.torch import compat
from colabguard.transfer.adapters.instances import fill, reduce_by_protocol
from colabguard.transfer.pickling.components import Attributes, own_dict
from colabguard.transfer.pickling.type_adapter import TypeAdapter

_SUBMODULES = compat.MODULE_TABLES[0]


def reduce_compiled(function: Any) -> Any:
    """None for a function that `torch.compile` did not make."""
    if (original := compat.uncompiled(function)) is None:
        return None
    context = inspect.getclosurevars(function).nonlocals.get("self")
    if type(context).__name__ == "DisableContext":
        return torch.compiler.disable, (original,)
    options = compat.compile_options(context) if hasattr(context, "callback") else None
    return None if options is None else (new_compiled, (original, options))


def new_compiled(original: Any, options: dict[str, Any]) -> Any:
    return torch.compile(original, **options)


class WrapperAttributes(Attributes):
    """The hooks of a compiled module's wrapper. The rest of it is rebuilt by compiling."""

    def view(self, obj: Any) -> Any:
        return {name: value for name, value in own_dict(obj).items() if type(value) is OrderedDict}

    def views(self, objects: Any, baseline: Any) -> list[Any]:
        return list(map(self.view, objects))

    def content(self, obj: Any) -> Any:
        return self.view(obj)

    def apply(self, obj: Any, content: Any) -> None:
        own_dict(obj).update(content)

    def edges(self, obj: Any, view: Any) -> Any:
        return [(("attr", _SUBMODULES), own_dict(obj)[_SUBMODULES]), *super().edges(obj, view)]


def _reduce_compiled_module(writer: Any, module: Any) -> Any:
    options = compat.compile_options(module.dynamo_ctx)
    if options is None:
        return reduce_by_protocol(writer, module)
    state = [(WRAPPER, WRAPPER.content(module) | {_SUBMODULES: own_dict(module)[_SUBMODULES]})]
    return new_compiled, (compat.uncompiled_module(module), options), state, None, None, fill


WRAPPER = WrapperAttributes()

COMPILED_MODULE_ADAPTER = TypeAdapter(_reduce_compiled_module, (WRAPPER,))
