"""A program that writes a log, and the real logrotate to rotate it."""

import itertools
import os
import subprocess
import time

from servers import debian_program

MODES = {
    "create": "create",
    "nocreate": "nocreate",
    "copy": "copy",
    "copy, compress": "copy\ncompress",
    "copytruncate": "copytruncate",
    "copytruncate, compress": "copytruncate\ncompress",
    "copytruncate, delaycompress": "copytruncate\ncompress\ndelaycompress",
    "renamecopy": "renamecopy",
    "compress": "create\ncompress",
    "delaycompress": "create\ncompress\ndelaycompress",
    "xz": "create\ncompress\ncompresscmd /usr/bin/xz\ncompressext .xz",
    "shred": "create\ncompress\nshred\nshredcycles 1",
    "start": "create\nstart 0",
    "extension": "create\nextension .log\ncompress",
    "addextension": "create\naddextension .txt",
    "dateext": "create\ndateext\ndateformat -%Y%m%d-{count}",
    "dateext, extension": "create\ndateext\ndateformat -%Y-%m-%d-{count}\nextension .log\ncompress",
    "olddir": "create\nolddir old\ncreateolddir",
    "olddir, compress": "create\nolddir old\ncreateolddir\ncompress",
    "olddir, copytruncate": "copytruncate\nolddir old\ncreateolddir",
    "notifempty": "create\nnotifempty",
}
"""The directives of logrotate's manual that change what happens to files. The others say when."""


class RotatedLog:
    """`written` is every whole line so far. With `append=False` the writer keeps its own offset,
    as after a shell's `>`."""

    def __init__(self, folder, mode, *, keep=100, append=True):
        self.folder, self.path = folder, folder / "app.log"
        self._directives = MODES.get(mode, mode)
        self._keep, self._append = keep, append
        self._numbers, self._rotations = itertools.count(), itertools.count(1000)
        self.written, self._file = [], None
        folder.mkdir(exist_ok=True)
        self.reopen()

    @property
    def renames(self):
        return not self._directives.startswith("copy")

    @property
    def keeps_the_file(self):
        """Whether a writer can go on in the old file after one rotation, and lose nothing."""
        copied = "renamecopy" in self._directives or "compress" in self._directives
        return not self.renames or not copied or "delaycompress" in self._directives

    def reopen(self):
        self.close()
        flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if self._append else 0)
        self._file = os.open(self.path, flags, 0o644)
        os.lseek(self._file, 0, os.SEEK_END)

    def close(self):
        self._file = self._file and os.close(self._file)

    def write(self, count=1, width=0):
        lines = [f"line {next(self._numbers)}".ljust(width, ".") for _ in range(count)]
        os.write(self._file, "".join(f"{line}\n" for line in lines).encode())
        self.written += lines

    def rotate(self, *, reopen=True):
        time.sleep(0.005)  # file times may move in steps of 4 ms
        directives = self._directives.format(count=next(self._rotations))
        config = self.folder.parent / "logrotate.conf"
        config.write_text(f"{self.path} {{\nmissingok\nrotate {self._keep}\n{directives}\n}}\n")
        config.chmod(0o644)
        logrotate = debian_program("logrotate")
        subprocess.run([logrotate, "--force", "--state", "/dev/null", config], check=True)
        time.sleep(0.005)
        if reopen and self.renames:
            self.reopen()
