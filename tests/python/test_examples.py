import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_paged_decode(device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "paged_decode.py"], text=True, env=os.environ | hidden
    )
    assert output == "lengths: [40, 45, 71, 110]\nmatches torch: True\n"
