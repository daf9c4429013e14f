"""`--wait`: staying with a sweep until it ends, and saying what holds it up."""

import collections
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from coherl.support.messages import log
from coherl.sweeps import squeue, status
from coherl.sweeps.status import Status

if TYPE_CHECKING:  # it loads JAX, which --status does without
    from coherl.sweeps.launch import Backlog

_MAX_POLL_SECONDS = 60.0
_PAUSES_SECONDS = (1, 10)  # before the second and the third try of a first call to Slurm

Result = TypeVar("Result")
Message = tuple[int, str]  # with its level


def patiently(begin: Callable[[], Result]) -> Result:
    """Tries three times. A Slurm that has never answered may be set up wrongly, so this does not wait for ever."""
    for seconds in _PAUSES_SECONDS:
        try:
            return begin()
        except squeue.NoAnswerError:
            log.info("Slurm did not answer. Trying again.")
            time.sleep(seconds)
    return begin()


def wait(statuses: list[Status], backlog: "Backlog | None" = None) -> list[Status]:
    """Until no run is queued, running or left to submit. It asks ever more rarely, to spare Slurm's controller."""
    start = time.monotonic()
    news = list(_news(statuses))
    shown: list[Message] = []
    is_current = True
    while backlog or not is_current or any(each.is_active for each in statuses):
        for level, line in news:
            if (level, line) not in shown:
                log.log(level, line)
        shown = news
        time.sleep(min(1 + (time.monotonic() - start) / 20, _MAX_POLL_SECONDS))
        try:
            if backlog:
                backlog.top_up(statuses)
            statuses = status.again(statuses)
            news, is_current = list(_news(statuses)), True
        except squeue.NoAnswerError as error:
            news, is_current = [(logging.INFO, f"Still waiting, although {error.what}.")], False
    return statuses


def _news(statuses: Sequence[Status]) -> Iterator[Message]:
    yield logging.INFO, status.count(statuses)
    stuck = collections.defaultdict(set)
    for each in statuses:
        if each.state == "queued" and each.entry and each.entry.obstacle:
            stuck[each.entry.obstacle].add(each.entry.job_id)
    for obstacle, job_ids in stuck.items():
        others = ""
        if len(job_ids) > 1:
            others = f" The same goes for {status.counted(len(job_ids) - 1, 'other job')}."
        yield logging.WARNING, f"Slurm job {min(job_ids)} {obstacle}.{others}"
