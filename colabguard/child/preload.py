"""Child process: import the framework before any cell does, and put its hooks in place."""

from __future__ import annotations

import importlib.util
import mmap
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from colabguard import native
from colabguard.child.kernel.launch_blocking import LaunchBlocking
from colabguard.child.resume.support import loop_support
from colabguard.child.steps.framework import Framework, LateTraining, Training, frameworks
from colabguard.compat.import_hook import after_import
from colabguard.log import OptionalFeature, log
from colabguard.model.errors import describe
from colabguard.model.events import Building, Event, Preloading, RuntimeChanged
from colabguard.model.findings import Runtime
from colabguard.plugins import loop_modules, preloaded_packages
from colabguard.transfer import process_settings
from colabguard.transfer.buffers.devices import devices_in_use
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.type_adapter import type_support


class Preloader:
    """Holds this child's `Framework`, and knows why there is none."""

    def __init__(self, ring: mmap.mmap, folder: Path, send: Callable[[Event], None]) -> None:
        self._ring, self._folder, self._send = ring, folder, send
        self.framework = Framework()
        self.unloadable: dict[str, str] = {}  # by package: why importing it failed
        self._tried: set[str] = set()
        self._limitation: str | None = None
        self._late: tuple[LateTraining, Namespace] | None = None
        self.blocking = LaunchBlocking()
        native.observers.append(lambda has_begun: send(Building(has_begun)))
        after_import(loop_modules(), _attach_to_loop)

    def load(self) -> None:
        """A package that cannot be imported fails only the cells that need it, each with the reason."""
        for package in preloaded_packages():
            if package in self._tried or package in self.unloadable:
                continue
            if importlib.util.find_spec(package) is None:  # it may yet be installed
                continue
            self._tried.add(package)
            self._send(Preloading(package))
            try:
                importlib.import_module(package)
            except BaseException as error:
                log.warning("%s cannot be imported", package, exc_info=True)
                self.unloadable[package] = describe(error)
            else:
                self._attach(package)
            self._send(Preloading(None))

    def wait_for_import(self) -> None:
        """In place of `load`.

        A cell may first install the package, or set variables that it reads as it loads.
        """

        def imported(package: str) -> None:
            self._tried.add(package)
            self._attach(package)
            self._send(RuntimeChanged(self.runtime()))
            if self._late:
                late, namespace = self._late
                late.begin(self.framework.training(namespace))

        after_import(preloaded_packages(), imported)

    def training(self, namespace: Namespace) -> Training:
        """For the next cell."""
        self._late = None if self._tried else (LateTraining(), namespace)
        return self._late[0] if self._late else self.framework.training(namespace)

    def _attach(self, package: str) -> None:
        self._limitation = f"Ops are not recorded, because colabguard could not attach to {package}."
        with OptionalFeature(f"Steps, ops and NaNs of {package} are not watched"):
            for attach in frameworks():
                self.framework = attach(self._ring, self._folder)
        process_settings.capture()  # loads our side of the library now, rather than in the first cell
        type_support()

    def runtime(self) -> Runtime:
        limitation = self._limitation
        for package, why in self.unloadable.items():
            limitation = (
                f"Ops are not recorded, because loading {package} failed ({why}). `%guard reset` tries again."
            )
        versions = {"Python": platform.python_version()}
        return self.framework.describe(
            Runtime(versions, "none", limitation, devices_in_use(), self.blocking.is_on)
        )


def _attach_to_loop(module: str) -> None:
    for support in loop_support():
        with OptionalFeature(f"The training loop of {module.partition('.')[0]} cannot be resumed"):
            support.attach(sys.modules[module])
