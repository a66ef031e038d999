"""Evaluating a sweep's scenarios in batches: in this process, in a process pool, or on Dask."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, nullcontext, suppress
from functools import lru_cache
from logging import CRITICAL
from typing import Any

from placesim.api.sweep.outcomes import Evaluator, Outcome
from placesim.errors import PlacesimError, missing_extra
from placesim.signals import defer_interrupt

Batch = Sequence[tuple[int, Mapping[str, Any]]]
"""The settings of some scenarios, each after its place in the grid."""
Done = dict[int, Outcome]

LOCAL = "local"
_CONNECT_S = 10
_POLL_S = 0.02
_PING_EVERY_S = 2
# A scheduler that does not answer for this long is taken as lost.
_ANSWER_S = 20
_CLOSE_S = 2


class WorkersLostError(PlacesimError):
    """A worker or the scheduler went away before the sweep was done."""


def run_in_process(evaluator: Evaluator, batches: Sequence[Batch]) -> Generator[Done]:
    """Yield the outcomes one by one, evaluated in this process."""
    for at, settings in (each for batch in batches for each in batch):
        yield {at: evaluator.evaluate(settings)}


def run_on_processes(evaluator: Evaluator, batches: Sequence[Batch], jobs: int) -> Generator[Done]:
    """Yield each batch's outcomes as it ends, evaluated by `jobs` processes of this machine."""
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed

    packed = pickle.dumps(evaluator.base)
    pool = ProcessPoolExecutor(min(jobs, len(batches)), initializer=_follow_the_parent)
    try:
        with defer_interrupt():
            futures = [pool.submit(_run_batch, packed, batch) for batch in batches]
        for future in as_completed(futures):
            yield future.result()
    except BrokenExecutor:
        raise WorkersLostError(
            "a worker was killed, perhaps for its memory. Try fewer jobs"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def run_on_dask(
    evaluator: Evaluator, batches: Sequence[Batch], dask: Any, jobs: int
) -> Generator[Done]:
    """Yield each batch's outcomes as it ends, evaluated on Dask.

    `dask` is a `Client`, a cluster, a scheduler's address, or 'local' for `jobs` new workers.
    """
    with ExitStack() as stack:
        client = _connect(dask, jobs, stack)
        yield from _gather(client, pickle.dumps(evaluator.base), batches)


def _connect(dask: Any, jobs: int, stack: ExitStack) -> Any:
    """Return a Dask client. Whatever is started for it is closed with `stack`."""
    try:
        with defer_interrupt():
            import distributed
    except ImportError:
        raise missing_extra("a sweep on Dask", "dask") from None
    if isinstance(dask, distributed.Client):
        return dask
    if dask == LOCAL:
        # The first lock starts multiprocessing's resource tracker, and that unblocks Ctrl-C.
        multiprocessing.get_context("spawn").Lock()
        with defer_interrupt():
            loopback = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": CRITICAL}
            dask = distributed.LocalCluster(n_workers=jobs, threads_per_worker=1, **loopback)
            stack.callback(_close, dask, _ANSWER_S)
    try:
        with defer_interrupt() if isinstance(dask, distributed.LocalCluster) else nullcontext():
            client = distributed.Client(dask, timeout=_CONNECT_S, set_as_default=False)
            stack.callback(_close, client, _CLOSE_S)
    except (OSError, ValueError, TypeError) as error:
        raise PlacesimError(f"--dask {dask}: cannot connect: {error}") from None
    return client


def _close(resource: Any, timeout_s: float) -> None:
    with defer_interrupt(), suppress(OSError, CancelledError):
        resource.close(timeout=timeout_s)


def _gather(client: Any, packed: bytes, batches: Sequence[Batch]) -> Generator[Done]:
    """Yield each batch as it ends. It polls, as Dask waits for ever on a silent scheduler."""
    import distributed

    futures: list[Any] = []
    try:
        base = client.submit(bytes, packed, pure=False)
        futures += (client.submit(_run_batch, base, batch, pure=False) for batch in batches)
        pending = distributed.as_completed(futures, loop=client.loop, with_results=True)
        ping_s = time.monotonic() + _PING_EVERY_S
        while not pending.is_empty():
            if pending.has_ready():
                _, done = next(pending)
                if isinstance(done, BaseException):
                    raise done
                yield done
            elif client.status != "running":
                raise ConnectionError
            elif time.monotonic() > ping_s:
                client.sync(client.scheduler.identity, callback_timeout=_ANSWER_S)
                ping_s = time.monotonic() + _PING_EVERY_S
            else:
                time.sleep(_POLL_S)
    except distributed.KilledWorker:
        raise WorkersLostError("a Dask worker was killed, perhaps for its memory") from None
    except Exception as error:
        if client.status == "running" and not isinstance(error, OSError | CancelledError):
            raise
        raise WorkersLostError("the connection to the Dask scheduler was lost") from None
    finally:
        # The scheduler drops the tasks that no client wants, and this does not wait for it.
        for future in futures:
            future.release()


def _run_batch(packed: bytes, batch: Batch) -> Done:
    evaluator = _unpack_evaluator(packed)
    return {at: evaluator.evaluate(settings) for at, settings in batch}


@lru_cache(maxsize=1)
def _unpack_evaluator(packed: bytes) -> Evaluator:
    """Unpickle a scenario once for each worker. The bytes are placesim's own, never a file's."""
    return Evaluator(pickle.loads(packed))


def _follow_the_parent() -> None:
    """Make a worker ignore Ctrl-C, and end with its parent even if that is killed."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
