"""Loads the compiled operators, and says which devices they run on."""

from importlib.resources import files

import torch

torch.ops.load_library(str(files("nybble") / "libnybble_ops.so"))
ops = torch.ops.nybble

DeviceLike = torch.device | str | int


def backend(device: torch.device) -> str:
    """The name of the back end for a device from `resolve_device`, or "none"."""
    return str(ops.backend(device.index if device.type == "cuda" else -1))


def resolve_device(device: DeviceLike | None) -> torch.device:
    """An existing device, with its index. None is the GPU if nybble runs on it, else the CPU."""
    if device is None:
        usable = torch.cuda.is_available() and backend(resolve_device("cuda")) != "none"
        return resolve_device("cuda" if usable else "cpu")
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"device is '{device}', but must be 'cpu', 'cuda' or 'cuda:N'")
    if parsed.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (parsed.index or 0) >= count:
        raise ValueError(f"device is '{device}', but torch finds {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if parsed.index is None else parsed
