"""``triolet``, with a view of what no route shows. The answers to two signals go to the log.

SIGUSR1 counts Trio's tasks. SIGUSR2 measures what only the garbage collector would have freed, and
turns the collector off, so that the next answer covers everything since.
"""

import gc
import logging
import os
import signal
import sys
from datetime import datetime

import trio

from triolet._cli import main


def count_tasks(task):
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return 1 + sum(map(count_tasks, children))


def measure_garbage():
    gc.disable()
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    sizes, pending = {}, gc.garbage[:]
    gc.garbage.clear()
    while pending:  # The collector lists no strings, nor containers that have only such.
        each = pending.pop()
        if id(each) not in sizes:
            sizes[id(each)] = sys.getsizeof(each)
            pending += (part for part in gc.get_referents(each) if not gc.is_tracked(part))
    return sum(sizes.values())


def write_time(formatter, record, form=None):
    """As the log's own date and time, but to the microsecond."""
    return datetime.fromtimestamp(record.created).isoformat(" ", "microseconds")


def answer(number, frame):
    is_tasks = number == signal.SIGUSR1
    value = count_tasks(trio.lowlevel.current_root_task()) if is_tasks else measure_garbage()
    gc.collect()  # What was measured.
    os.write(2, b"probe=%d\n" % value)


if __name__ == "__main__":
    logging.Formatter.formatTime = write_time
    signal.signal(signal.SIGUSR1, answer)
    signal.signal(signal.SIGUSR2, answer)
    main()
