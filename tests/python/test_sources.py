"""What docs/architecture.md says of the C++ sources."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = {path: path.read_text() for path in (ROOT / "src").glob("*/*")}


def includes(text):
    return re.findall(r'#include "(\w+)/(.+)"', text)


def test_a_folder_includes_only_those_listed_before_it():
    listed = re.findall(r"^\| `src/(\w+)`", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert set(listed) == {path.parent.name for path in SOURCES}
    order = ["nybble", *listed]
    for path, text in SOURCES.items():
        for folder, name in includes(text):
            assert order.index(folder) <= order.index(path.parent.name), (path, name)


def test_every_file_is_built_or_included():
    used = {"/".join(include) for text in SOURCES.values() for include in includes(text)}
    used |= set((ROOT / "src/CMakeLists.txt").read_text().split())
    assert {f"{path.parent.name}/{path.name}" for path in SOURCES} - used == set()
