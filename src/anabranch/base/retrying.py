"""How long we pause before trying something again. Every such pause is set here."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple


class Backoff(NamedTuple):
    first: float
    longest: float
    factor: float = 2.0

    def pause(self, failures: int) -> float:
        """Give the seconds to wait after this many failures in a row."""
        return min(self.first * self.factor ** min(failures - 1, 64), self.longest)

    def longer(self, pause: float) -> float:
        """Give the pause that follows this one. After no pause, that is the first."""
        return min(max(self.first, pause * self.factor), self.longest)

    def attempts(self, seconds: float = math.inf) -> Iterator[int]:
        """Give 1, 2, 3 and so on, and sleep in between. Stop once `seconds` have passed.

        for _ in LOCK.attempts(1):
            if try_to_lock():
                break
        else:
            raise TimeoutError
        """
        deadline, attempt = time.monotonic() + seconds, 1
        yield attempt
        while time.monotonic() < deadline:
            time.sleep(self.pause(attempt))
            attempt += 1
            yield attempt


LOCK = Backoff(0.01, 0.05)
"""For a lock or a file that another process holds for a moment."""
STORE = Backoff(0.1, 0.2)
"""For a store that cannot be reached, or refuses a commit. Everything waits for it."""
HOST = Backoff(0.1, 2.0)
"""For a host that cannot start, or cannot be sent to."""
EFFECT = Backoff(0.1, 60.0)
"""For an effect that raised."""
CONNECTOR = Backoff(1.0, 1.0)
"""For a live job's source or sink that is unavailable."""
COMMIT = Backoff(0.02, 1.0)
"""For a table to which another writer has just committed. The pause is a random part of this."""
WEB_SERVER = Backoff(0.02, 0.5, 1.25)
"""For a web-key's server that cannot be reached, while a caller outside vats waits."""
WEB_ANSWER = Backoff(0.01, 2.0, 1.5)
"""For a vat's call on a web-key that has not been answered yet."""
