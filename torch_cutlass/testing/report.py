"""The report of `verify`, which a user can send to us: it names no person, machine or folder."""

import errno
import json
import platform
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..planner.gpus import Gpu
from ..runtime.devices import driver_versions
from ..runtime.json_files import members_of, read_json
from ..runtime.user_files import ContentError, replace_text
from ..runtime.verify_results import record_path
from .results import Outcome, Result

FORMAT_VERSION = 1
FILE_NAME = "verify-report.json"
_FOLDERS = re.compile(r"(?<![\w.])~?/(?:[^\s/]+/)+")


def default_report_path() -> Path:
    return record_path().with_name(FILE_NAME)


def write_report(
    path: Path,
    gpu: Gpu,
    settings: Mapping[str, Any],
    kernels: Sequence[str],
    results: Sequence[Result],
) -> None:
    """Kernels that have no result, since the run was cut short, are listed as untried."""
    untried = {name: Result(name, None, Outcome.UNTRIED) for name in kernels}
    every = (untried | {result.kernel: result for result in results}).values()
    document = {
        "version": FORMAT_VERSION,
        "versions": {
            "torch_cutlass": __version__,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "python": platform.python_version(),
        },
        "processor": platform.machine(),
        "gpu": {field: getattr(gpu, field) for field in ("name", "arch", "sms", "l2_bytes")},
        "driver": driver_versions(),
        "settings": settings,
        "outcomes": Counter(result.outcome.value for result in every),
        "kernels": {
            result.kernel: {
                "build": result.build,
                "outcome": result.outcome.value,
                "faults": [_without_folders(fault) for fault in result.faults],
            }
            for result in every
        },
    }
    text = json.dumps(document, indent=1) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not _is_kept(path):
        path.write_text(text, encoding="utf-8")
    elif path.exists() and path.stat().st_size and not _is_report(path):
        cause = "it is not a report of `verify`, so it stays; name another file with --report"
        raise FileExistsError(errno.EEXIST, cause, str(path))
    else:
        replace_text(path, text)


def _is_kept(path: Path) -> bool:
    """Unlike a pipe or /dev/stdout, even where that leads to a file."""
    return path.is_file() and path.parent not in (Path("/dev"), Path("/dev/fd"))


def _is_report(path: Path) -> bool:
    try:
        file = read_json(path)
    except ContentError:
        return False
    names = members_of(file.value).keys()
    return not file.title.strip() and names >= {"versions", "outcomes", "kernels"}


def _without_folders(text: str) -> str:
    """Of each path, only the file's name stays."""
    # The home folder goes first, as its name may have a space in it, or end the path.
    home = str(Path.home())
    return _FOLDERS.sub("", text.replace(home, "~") if home != "/" else text).replace("~/", "")
