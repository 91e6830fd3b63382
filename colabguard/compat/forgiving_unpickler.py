"""An unpickler that goes on past what it cannot rebuild. Only pickle's private Python twin allows that."""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Callable
from typing import IO, Any, ClassVar

_PythonUnpickler: Any = pickle._Unpickler
# The opcodes that run other people's code. These make an object of so many items on the stack,
_MAKERS = {pickle.STACK_GLOBAL: 2, pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3}
# these put so many items into the object below them,
_FILLERS = {pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2}
# and these take all the items above the last mark.
_MARKED = (pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS, pickle.FROZENSET)

StandIn = Callable[[Exception, list[Any], bool], object]


def _step(opcode: bytes) -> Callable[[Any], None]:
    real = _PythonUnpickler.dispatch[opcode[0]]

    def load(unpickler: Any) -> None:
        stack = unpickler.metastack[-1] if opcode in _MARKED else unpickler.stack
        is_maker = opcode in _MAKERS or opcode == pickle.FROZENSET
        height = len(stack) - _MAKERS.get(opcode, _FILLERS.get(opcode, 0))
        operands = stack[height if is_maker else height - 1 :]
        try:
            real(unpickler)
        except Exception as error:
            del stack[height:]
            # A state setter is called as `setter(obj, state)`, with the object also below it on the stack.
            is_setter = opcode == pickle.REDUCE and len(operands[1]) == 2 and operands[1][0] is _top(stack)
            if is_maker:
                stack.append(unpickler.stand_in(error, operands, False))
            if not is_maker or (is_setter and unpickler.is_next(pickle.POP)):
                unpickler.replace(height - 1, unpickler.stand_in(error, [stack[height - 1]], True))

    return load


def _top(stack: list[Any]) -> object:
    return stack[-1] if stack else stack


class ForgivingUnpickler(_PythonUnpickler):  # type: ignore[misc]
    """An unpickler that puts what `stand_in` returns in the place of each object that fails.

    `stand_in` gets the error, the operands, and whether the first of them is an object that was being filled.
    """

    dispatch: ClassVar[dict[int, Any]] = _PythonUnpickler.dispatch | {
        opcode[0]: _step(opcode) for opcode in (*_MAKERS, *_FILLERS, *_MARKED)
    }

    def __init__(self, file: IO[bytes], start: int, failed: pickle.Unpickler, stand_in: StandIn) -> None:
        """Prepare to read from `start`, the beginning of the pickle on which `failed` has failed."""
        super().__init__(file)
        file.seek(0)
        earlier = 0
        while file.tell() < start:
            earlier += sum(opcode.name == "MEMOIZE" for opcode, _, _ in pickletools.genops(file))
        self.memo: dict[int, Any] = {
            number: obj for number, obj in failed.memo.copy().items() if number < earlier
        }
        self.stand_in = stand_in
        self._file = file

    def is_next(self, opcode: bytes) -> bool:
        frame = self._unframer.current_frame
        source = frame if frame and frame.tell() < len(frame.getbuffer()) else self._file
        position = source.tell()
        found = source.read(1)
        source.seek(position)
        return bool(found == opcode)

    def replace(self, height: int, stand_in: object) -> None:
        """Replace a half-built object on the stack, and for all later references to it."""
        half_built = self.stack[height]
        self.stack[height] = stand_in
        for number in reversed(self.memo):
            if self.memo[number] is half_built:
                self.memo[number] = stand_in
                break
