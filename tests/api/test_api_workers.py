"""A task that ends or hangs its process costs only itself."""

import os
import time
from functools import partial

import pytest
import torch  # noqa: F401  (forked processes then have it)

from attnc import workers
from attnc.workers import Failure, Workers

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def forked(monkeypatch):
    """Forking spares each process the import of torch, and lets it inherit a patch."""
    context = workers.get_context("fork")
    monkeypatch.setattr(workers, "get_context", lambda method: context)
    monkeypatch.setattr(workers, "_release_device", lambda: 1 / ("SPOILT" not in os.environ))


def spoil():
    os.environ["SPOILT"] = "1"
    return os.getpid()


@pytest.mark.lengthy
def test_a_lost_process_is_replaced(forked):
    tasks = [os.getpid, partial(int, "x"), spoil, os.getpid, partial(os._exit, 3)]
    tasks += [partial(time.sleep, 60), os.getpid]
    with Workers(1, timeout=3) as pool:
        first, raised, spoilt, second, ended, hung, third = (each for _, each in pool.run(tasks))
    assert first == spoilt and len({os.getpid(), first, second, third}) == 4
    assert raised.words.startswith("ValueError: invalid literal")
    assert ended == Failure("its process ended with status 3")
    assert hung == Failure("it took over 3 s", timed_out=True)
    with pytest.raises(ProcessLookupError):
        os.kill(third, 0)


def test_the_queue_moves_while_the_caller_does_other_work(forked, tmp_path):
    files = [tmp_path / name for name in "abcde"]
    with Workers(2) as pool:
        for file in files:
            pool.submit(file.touch)
        deadline = time.monotonic() + 30
        while not all(file.exists() for file in files):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_tasks_given_singly_go_to_the_first_process(forked):
    with Workers(3) as pool:
        first = pool.call(os.getpid)
        list(pool.run([partial(time.sleep, 0.2)] * 3))
        pool.keep(2)
        assert {pool.call(os.getpid) for _ in range(5)} == {first}


def test_leaving_gives_up_what_runs_and_what_waits(forked):
    with Workers(1) as pool:
        pid = pool.call(os.getpid)
        running, waiting = (pool.submit(partial(time.sleep, 600)) for _ in range(2))
        while not running.running():
            time.sleep(0.01)
    assert isinstance(running.result(), Failure) and waiting.cancelled()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
