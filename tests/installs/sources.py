"""A copy of the project to build from, so that builds leave nothing in the checkout."""

import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FILES = ("LICENSE", "MANIFEST.in", "Makefile", "NOTICE", "README.md", "pyproject.toml", "setup.py")
MAIN_JOB = Path(__file__).with_name("main_job.py")


def copy_project(folder):
    for tree in ("csrc", "torch_cutlass"):
        ignored = shutil.ignore_patterns("_lib", "__pycache__")
        shutil.copytree(ROOT / tree, folder / tree, ignore=ignored)
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    return folder
