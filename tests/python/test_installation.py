import subprocess
import sys
from importlib.resources import files


def test_the_library_needs_none_of_torchs_cpp_abi_and_no_python():
    command = [
        "nm",
        "--dynamic",
        "--undefined-only",
        "--demangle",
        files("nybble") / "libnybble_ops.so",
    ]
    names = [
        line.split(maxsplit=1)[1]
        for line in subprocess.check_output(command, text=True).splitlines()
    ]
    assert "aoti_torch_empty_strided" in names
    assert [name for name in names if name.startswith(("at::", "c10::", "torch::", "Py"))] == []


def test_the_first_call_needs_no_other_program(device):
    program = f"""
import torch, nybble
w = nybble.quantize(torch.ones(8, 128, device="{device}"), symmetric=False)
print(nybble.linear(torch.ones(128, dtype=w.dtype, device=w.device), w)[0].round().item())
"""
    command = ["env", "PATH=", sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True) == "128.0\n"
