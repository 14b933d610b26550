"""Runs the example program and the manual's code snippets, which contain their own assertions."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import cann_bench
from cann_bench.api.options import Options

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["../README.md", "api.md", "drop-in.md", "serving.md", "training.md", "variants.md"])
def test_snippets_run(page):
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert snippets
    torch.manual_seed(0)
    exec(compile("\n".join(snippets), page, "exec"), {})


def test_every_public_name_and_option_is_documented():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in (*cann_bench.__all__, *Options.__annotations__) if f"`{name}" not in page] == []


def test_continuous_batching_example_finishes_every_request(capsys):
    runpy.run_path(str(ROOT / "examples" / "continuous_batching.py"), run_name="__main__")
    assert capsys.readouterr().out.count("finished") == 5
