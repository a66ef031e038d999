"""A sweep's scenarios, a batch at a time: here, on local processes, or on a Dask cluster."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack
from functools import lru_cache
from logging import ERROR
from typing import Any

from placesim.analysis.whatifs.outcomes import Evaluator, Outcome
from placesim.errors import PlacesimError, missing_extra
from placesim.signals import handling

Batch = Sequence[tuple[int, Mapping[str, Any]]]
"""The settings of some scenarios, each after its place in the grid."""
Done = dict[int, Outcome]

LOCAL = "local"
_CONNECT_S = 10


def here(evaluator: Evaluator, batches: Sequence[Batch]) -> Generator[Done]:
    """In this process."""
    for at, settings in (each for batch in batches for each in batch):
        yield {at: evaluator.outcome(settings)}


def on_processes(evaluator: Evaluator, batches: Sequence[Batch], jobs: int) -> Generator[Done]:
    """On `jobs` processes of this machine."""
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed

    packed = pickle.dumps(evaluator.base)
    pool = ProcessPoolExecutor(min(jobs, len(batches)), initializer=_follow_the_parent)
    try:
        for future in as_completed([pool.submit(_run, packed, batch) for batch in batches]):
            yield future.result()
    except BrokenExecutor:
        raise PlacesimError("a worker was killed, perhaps for its memory. Try fewer jobs") from None
    finally:
        pool.shutdown(cancel_futures=True)


def on_dask(
    evaluator: Evaluator, batches: Sequence[Batch], dask: Any, jobs: int
) -> Generator[Done]:
    """On a `Client`, a cluster, a scheduler's address, or `jobs` workers of a 'local' cluster."""
    try:
        import distributed
    except ImportError:
        raise missing_extra("a sweep on Dask", "dask") from None
    with ExitStack() as stack:
        if dask == LOCAL:
            # Its workers inherit this, and so leave Ctrl-C to their parent.
            with handling(signal.SIGINT, signal.SIG_IGN):
                loopback = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": ERROR}
                cluster = distributed.LocalCluster(n_workers=jobs, threads_per_worker=1, **loopback)
            dask = stack.enter_context(cluster)
        try:
            if not isinstance(dask, distributed.Client):
                client = distributed.Client(dask, timeout=_CONNECT_S, set_as_default=False)
                dask = stack.enter_context(client)
        except (OSError, ValueError, TypeError) as error:
            raise PlacesimError(f"--dask {dask}: cannot connect: {error}") from None
        packed = dask.submit(bytes, pickle.dumps(evaluator.base), pure=False)
        futures = [dask.submit(_run, packed, batch, pure=False) for batch in batches]
        stack.callback(dask.cancel, futures)
        try:
            for future in distributed.as_completed(futures, loop=dask.loop):
                yield future.result()
        except distributed.KilledWorker:
            raise PlacesimError("a Dask worker was killed, perhaps for its memory") from None


def _run(packed: bytes, batch: Batch) -> Done:
    evaluator = _evaluator(packed)
    return {at: evaluator.outcome(settings) for at, settings in batch}


@lru_cache(maxsize=1)
def _evaluator(packed: bytes) -> Evaluator:
    """The bytes are this program's own, never a file's."""
    return Evaluator(pickle.loads(packed))


def _follow_the_parent() -> None:
    """The parent sees to Ctrl-C, and a worker ends with it even if it is killed."""

    def end_with_it() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_it, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
