"""Keeps BLAS at one thread during the search.

The quantizer's matrix products are small: more threads gain nothing, and crawl when the cores are busy.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_libraries = cache(ThreadpoolController)
_holder = threading.Lock()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Sets the limit and lifts it again, unless another thread holds it.

    The limit usually belongs to the whole process, so a second thread would take the 1 for the user's own setting and
    restore that. Nor can the last thread to leave lift it, since some libraries obey only the thread that set it.
    """
    with ExitStack() as stack:
        if _holder.acquire(blocking=False):
            stack.callback(_holder.release)
            stack.enter_context(_libraries().limit(limits=1, user_api="blas"))
        yield
