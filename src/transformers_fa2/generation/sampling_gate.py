"""Keep the start of a capture and other threads' sampling apart.

For that moment torch claims the process's default generator, and a draw from it raises. So there is one gate, as there
is one generator.
"""

import contextlib
import threading
from collections.abc import Iterator

# A thread that stays between two forward passes for longer is waiting, in its streamer for example, and not drawing.
PATIENCE_SECONDS = 2.0


class SamplingGate:
    def __init__(self) -> None:
        self._entrance, self._left = threading.Lock(), threading.Condition()
        self._inside: set[int] = set()

    def enter(self) -> None:
        """This thread may draw from now on."""
        with self._entrance, self._left:
            self._inside.add(threading.get_ident())

    def leave(self) -> bool:
        """Returns whether this thread was inside."""
        if threading.get_ident() not in self._inside:
            return False
        with self._left:
            self._inside.remove(threading.get_ident())
            self._left.notify_all()
        return True

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        was_inside = self.leave()  # an assistant's `generate` runs within another
        try:
            self.enter()
            yield
        finally:
            self.leave()
            if was_inside:
                self.enter()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Wait for those inside to leave, and let nobody in."""
        with self._entrance:
            with self._left:
                self._left.wait_for(lambda: not self._inside, PATIENCE_SECONDS)
            yield


SAMPLING_GATE = SamplingGate()
