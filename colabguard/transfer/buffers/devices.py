"""Accelerators, as the core sees them. A library provides `DEVICES` for those that it drives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

from colabguard.plugins import ExtensionPoint
from colabguard.transfer.buffers.regions import Region


class Devices(ABC):
    """The accelerators of one library. No method starts one that this process has not used."""

    @abstractmethod
    def in_use(self) -> int:
        """How many of them this process has started."""

    @abstractmethod
    def check_room(self, regions: Iterable[Region], *, first_use: bool) -> None:
        """Raises CannotCross unless a child's copy of these regions fits, with a context on `first_use`."""

    @abstractmethod
    def failure(self) -> str | None:
        """Why this process can no longer use them, or None."""

    @abstractmethod
    def memory_in_use(self) -> int:
        """In bytes, over all of them."""

    @abstractmethod
    def release(self) -> None:
        """Hand cached memory back to the driver, for the other process to use."""


device_support = ExtensionPoint[Devices]("devices", without_it="The GPUs of {} are not looked after")


def devices_in_use() -> int:
    return sum(devices.in_use() for devices in device_support())


def device_failure() -> str | None:
    return next(filter(None, (devices.failure() for devices in device_support())), None)
