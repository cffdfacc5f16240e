"""The number of calls varies from run to run; the program's random numbers must not."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from truelap.backends import pytorch


@contextmanager
def random_state_kept() -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            restore.callback(numpy.set_state, numpy.get_state(legacy=False))
        restore.callback(pytorch.save_random_state())
        yield
