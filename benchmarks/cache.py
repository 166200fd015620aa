"""Keep results that are slow to get and are not timings. Delete `.cache` to start afresh."""

import json
import os
from pathlib import Path

FOLDER = Path(__file__).parent / ".cache"


def cached(key, compute):
    """Return the JSON value stored under `key`, from `compute()` if there is none yet."""
    path = FOLDER / f"{key}.json"
    if not path.exists():
        value = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(value))
        draft.replace(path)
    return json.loads(path.read_text())
