"""`gridwork devices`."""

from rich import box
from rich.console import Console
from rich.table import Table

from gridwork.runtime import discovery


def devices() -> None:
    """List the devices that can run kernels here, and say why if CUDA or OpenCL has none."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Device", "Name", "Arch"):
        table.add_column(heading, overflow="fold")
    for heading in ("Units", "Memory", "Shared"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Features", overflow="fold")
    for device in discovery.devices():
        sizes = f"{device.memory / 2**30:.1f} GiB", f"{device.max_shared_bytes // 1024} KiB"
        features = ", ".join(sorted(device.features))
        table.add_row(device.id, device.name, device.arch, str(device.compute_units), *sizes, features)
    console = Console(markup=False, highlight=False)
    console.print(table)
    for reason in discovery.why_some_are_missing():
        console.print(reason, soft_wrap=True)
    console.print(f"A DeviceContext with no name is on {discovery.best_device_name()}.")
