"""Where anabranch keeps what belongs to the user rather than to a job."""

import os


def user_folder() -> str:
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return os.environ.get("ANABRANCH_HOME") or f"{data}/anabranch"
