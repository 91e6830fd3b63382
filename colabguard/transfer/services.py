"""Helper processes of libraries. One that the child started would end with it, so the notebook starts it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from colabguard.plugins import ExtensionPoint


@dataclass(frozen=True)
class Service:
    """A helper process of one library, which provides this as `SERVICE`."""

    start: Callable[[], None]
    address: str  # the environment variable by which it is found


services = ExtensionPoint[Service]("service", without_it="What {} starts ends with the child")


def start_services(code: str) -> dict[str, str]:
    """Those that this code may use. Returns their addresses, for the child's environment."""
    wanted = services.named_in(code.lower())
    for service in wanted:
        service.start()
    return {
        service.address: os.environ[service.address] for service in wanted if service.address in os.environ
    }
