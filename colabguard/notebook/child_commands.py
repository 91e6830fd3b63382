"""Notebook process: the commands of %guard that work on the child."""

from __future__ import annotations

from dataclasses import dataclass

from colabguard.model.findings import Runtime
from colabguard.model.units import counted, size_text
from colabguard.notebook.config import ColabGuard
from colabguard.supervisor.listener import Listener
from colabguard.supervisor.process.machine import MachineMemory
from colabguard.supervisor.process.pool import ChildPool
from colabguard.supervisor.process.probes import memory_of
from colabguard.supervisor.variables.switch import VariablesSwitch


@dataclass
class ChildCommands:
    """The commands `status` and `reset`."""

    children: ChildPool
    machine: MachineMemory
    config: ColabGuard
    variables: VariablesSwitch

    def status(self) -> None:
        resident = self.variables.resident
        child = (
            resident.host.start()
            if resident
            else self.children.current or self.children.get(self.config.blocking)
        )
        for _ in child.wait(lambda: child.process.pid, lambda: child.read(0.05), patience=1):
            pass
        child.read(0)
        state = "ready" if child.is_idle else "warming up"
        if child.has_died:
            state = "dead; the next guarded cell replaces it"
        pid = child.process.pid or 0
        runtime = child.runtime
        lines = {
            "Child": f"pid {pid}, {state}, {size_text(memory_of(pid))}, {counted(child.cells, 'cell')} run",
            "Variables": f"in the child (`%guard all`), with checkpoints in {resident.store.local.folder}"
            if resident
            else "",
            "Launches": f"CUDA_LAUNCH_BLOCKING={int(runtime.blocks_launches)}",
            "Recorder": _recorder(runtime, "imported yet" if resident else "installed")
            if runtime.versions
            else "",
            "Versions": ", ".join(f"{name} {version}" for name, version in runtime.versions.items()),
            "Runs": str(self.config.runs_folder()),
            "Limits": self.machine.shortfall(),
            "Log": self.config.log_file,
        }
        print("\n".join(f"{label:<10}{text}" for label, text in lines.items() if text))

    def reset(self) -> None:
        resident = self.variables.resident
        blocking = resident.host.blocking if resident else self.config.blocking
        print(*self.variables.current.reset(blocking, Listener()), sep="\n")


def _recorder(runtime: Runtime, needed: str) -> str:
    return runtime.limitation or (
        "native" if runtime.recorder == "native" else f"none, as torch is not {needed}"
    )
