import os
import re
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


def test_minilm_keeps_its_embeddings_in_mode_1(device):
    command = [sys.executable, EXAMPLES / "embed_int8.py", "--device", str(device)]
    cosines = dict(
        re.findall(r"(.+): cosine with fp32 (\S+)", subprocess.check_output(command, text=True))
    )
    assert float(cosines["mode 1"]) >= 0.99
    assert cosines["mode 2"] == cosines["mode 3"]
