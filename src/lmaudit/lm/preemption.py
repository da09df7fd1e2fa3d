"""How a scheduled job asks its training to save a checkpoint and stop.

The request is a file, since the ranks may be child processes or on other nodes.
"""

import os
from pathlib import Path

STOP_FILE_VARIABLE = "LMAUDIT_STOP_FILE"


def find_stop_path() -> Path | None:
    """Return the path whose existence is the request; None outside a job that can be requeued."""
    return Path(path) if (path := os.environ.get(STOP_FILE_VARIABLE)) else None


def is_stop_requested() -> bool:
    path = find_stop_path()
    return path is not None and path.exists()
