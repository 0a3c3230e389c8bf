import logging
import sys
from collections import Counter

from histories.checking import anomalies
from histories.recording import record

logging.disable()  # of calls that fail as asked, after a restart has dropped their callers
first, count = map(int, sys.argv[1:])
found = Counter()
for seed in range(first, first + count):
    for anomaly in anomalies(*record(seed)):
        print(f"seed {seed}: {anomaly}", flush=True)
        found[anomaly.kind] += 1
print(f"{count} seeds: {dict(found) or 'no anomalies'}")
sys.exit(bool(found))
