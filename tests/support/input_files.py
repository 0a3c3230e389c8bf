"""Small input files, and what a reader diverts from them."""

import json

import anabranch as ab
from anabranch import sinks


def saved(folder, content, name="in.txt"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def diverted(folder, read):
    bad = folder / "bad.jsonl"
    records = read(on_error=ab.divert(sinks.jsonl(bad, overwrite=True))).to_list()
    return records, [json.loads(line) for line in bad.read_text().splitlines()]
