"""A progress bar for work that is usually over before anyone could read one."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(doing: str, total: int | None, unit: str) -> "tqdm[Any]":
    interval = 0.2 if sys.stderr and sys.stderr.isatty() else 5
    return tqdm(desc=doing, total=total, unit=f" {unit}", unit_scale=True, delay=1, mininterval=interval, leave=False)
