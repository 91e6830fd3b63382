"""Child process: follow and resume the loop of a `Trainer`.

A snapshot has the trainer itself, with its model, optimizer, scheduler and callbacks. To resume, `train`
is given a checkpoint that holds only the number of the step, and is kept from loading or making anew what
the snapshot has. At its first draw the loader is wound forward, and the trainer gets its attributes back.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import tempfile
from types import ModuleType
from typing import Any

from colabguard.child.program.reach import is_users_function
from colabguard.child.resume.support import LoopSupport
from colabguard.child.steps.library_loops import EpochLoop, running, stand_in
from colabguard.libraries.huggingface import compat
from colabguard.model.position import Epoch
from colabguard.transfer import process_settings

_NAME = "transformers.Trainer"
_PASSED_ON = ("trial", "ignore_keys_for_eval")  # the arguments of `train` that a resumed one gets too


class TrainerLoop(EpochLoop):
    """One call of `Trainer.train`."""

    def __init__(self, trainer: Any, arguments: dict[str, Any], resumed: Epoch | None = None) -> None:
        super().__init__(_NAME, trainer, resumed)
        self._arguments = {name: arguments[name] for name in _PASSED_ON if name in arguments}
        self._generators = process_settings.capture(process_settings.GENERATORS)  # for making the loader
        self._epoch_number, self._steps_per_epoch, self._draws = 0, 0, 0
        self.detour = contextlib.ExitStack()  # what holds only on the way back to the snapshot's step

    def counters(self) -> dict[str, float]:
        return {"epoch": self._epoch_number, "step": self.owner.state.global_step + 1}

    def saved(self) -> dict[str, Any]:
        # `train` works out its place from the step, as if no epoch had been cut short.
        step = self._epoch_number * self._steps_per_epoch + self._draws
        return {
            "epoch": self.epoch,
            "step": step,
            "draws": self._draws,
            "arguments": self._arguments,
            "generators": self._generators,
        }

    def on_epoch_begin(self, loader: Any) -> None:
        self.begin_epoch([loader])
        self._steps_per_epoch, self._draws = 0, self._draws if self.is_resuming else 0

    def draw(self, get_batches: Any, iterator: Any) -> Any:
        """The batches of one step."""
        if not self._steps_per_epoch:
            self._epoch_number, self._steps_per_epoch = compat.place_in_training(sys._getframe())
        if self.is_resuming:
            self.wind(iterator)
            self.detour.close()
            self.arrive()
        self.before_draw(self.owner.state.global_step, lambda: self.owner.state.max_steps)
        drawn = get_batches()
        self._draws += 1
        self.after_draw(drawn[0])
        return drawn

    def prepare_detour(self, saved: dict[str, Any]) -> str:
        """Returns the checkpoint to give to `train`."""
        trainer, module, detour = self.owner, sys.modules["transformers.trainer"], self.detour
        self._draws, self._generators = saved["draws"], saved["generators"]
        process_settings.apply(self._generators, process_settings.GENERATORS)
        if hook := vars(trainer).pop("neftune_hook_handle", None):  # `train` adds it again
            hook.remove()
        detour.callback(_put_back, trainer, dict(vars(trainer)))
        vars(trainer).update({"model_init": None, compat.REMAKES_SCHEDULER: False})
        detour.enter_context(stand_in(trainer, {compat.LOAD_WEIGHTS: lambda *_: None}))
        detour.enter_context(stand_in(trainer.args, {"eval_on_start": False, "ignore_data_skip": False}))
        detour.enter_context(stand_in(module, {"skip_first_batches": lambda loader, *_: loader}))
        for callback in trainer.callback_handler.callbacks:
            if getattr(callback, compat.IS_SET_UP, None) is True and type(callback).__module__.startswith(
                "transformers."
            ):
                setattr(callback, compat.IS_SET_UP, False)  # its run may have ended with its process

        folder: str = detour.enter_context(tempfile.TemporaryDirectory())
        state = dataclasses.replace(
            trainer.state, global_step=saved["step"], log_history=[], stateful_callbacks={}
        )
        state.save_to_json(os.path.join(folder, module.TRAINER_STATE_NAME))
        return folder


def _put_back(trainer: Any, attributes: dict[str, Any]) -> None:
    """Its state and its running totals. The user may have asked for more steps since."""
    for name in ("max_steps", "num_train_epochs"):
        setattr(attributes["state"], name, getattr(trainer.state, name))
    vars(trainer).update(attributes)


class Trainers(LoopSupport):
    """Follows and resumes `Trainer.train`, and with it the trainers of TRL."""

    name = _NAME

    def attach(self, module: ModuleType) -> None:
        if module.__name__ != "transformers.trainer":
            return
        trainer, handler = module.Trainer, module.CallbackHandler
        real_train, real_draw, real_event = trainer.train, trainer.get_batch_samples, handler.call_event
        self._real_train, parameters = real_train, list(inspect.signature(real_train).parameters)[1:]

        @functools.wraps(real_train)
        def train(self: Any, *args: Any, **kwargs: Any) -> Any:
            with TrainerLoop(self, dict(zip(parameters, args, strict=False)) | kwargs):
                return real_train(self, *args, **kwargs)

        @functools.wraps(real_draw)
        def get_batch_samples(self: Any, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
            draw = functools.partial(real_draw, self, epoch_iterator, *args, **kwargs)
            loop = running(TrainerLoop)
            return loop.draw(draw, epoch_iterator) if loop and loop.owner is self else draw()

        @functools.wraps(real_event)
        def call_event(self: Any, event: str, *args: Any, **kwargs: Any) -> Any:
            if not (loop := running(TrainerLoop)) or loop.owner.callback_handler is not self:
                return real_event(self, event, *args, **kwargs)
            if (
                loop.is_resuming
            ):  # the user's callbacks have had this event, and its effect is in the snapshot
                others = [
                    each for each in self.callbacks if not is_users_function(getattr(type(each), event, None))
                ]
                with stand_in(self, {"callbacks": others}):
                    control = real_event(self, event, *args, **kwargs)
            else:
                control = real_event(self, event, *args, **kwargs)
            if event == "on_epoch_begin":
                loop.on_epoch_begin(self.train_dataloader)
            elif event == "on_substep_end":
                loop.next_batch()
            return control

        trainer.train, trainer.get_batch_samples, handler.call_event = train, get_batch_samples, call_event

    def resume(self, owner: Any, saved: dict[str, Any]) -> Any:
        loop = TrainerLoop(owner, saved["arguments"], saved["epoch"])
        with loop, loop.detour:
            return self._real_train(
                owner, resume_from_checkpoint=loop.prepare_detour(saved), **saved["arguments"]
            )


LOOPS = Trainers()
