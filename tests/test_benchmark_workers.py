"""The benchmark's processes prepare side by side, measure alone, and fail alone."""

import multiprocessing
import os
import signal
import threading
import time

from benchmarks.workers import in_turns


def logging_task(task):
    log, name, partner = task

    def write(event):
        with log.open("a") as file:
            print(event, name, file=file)

    def measure():
        write("start")
        time.sleep(0.05)
        write("stop")
        return name.upper()

    write("prepare")
    while f"prepare {partner}" not in log.read_text():
        time.sleep(0.01)
    time.sleep(0.2 * (name == "b"))
    write("prepared")
    return measure


def faulty_task(task):
    faults = {
        "raises": lambda: int("a wrong result"),
        "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hangs": threading.Event().wait,
        "works": lambda: "figures",
    }
    preparing, measuring = task
    faults[preparing]()
    return faults[measuring]


def test_nothing_runs_beside_a_measurement(tmp_path):
    log = tmp_path / "log"
    tasks = [(log, "a", "b"), (log, "b", "a"), (log, "c", "c")]
    assert list(in_turns(logging_task, tasks, 2, 60)) == list(zip(tasks, "ABC", strict=True))
    events = log.read_text().splitlines()
    assert sorted(events[:4]) == ["prepare a", "prepare b", "prepared a", "prepared b"]
    assert events[4:8] == ["start a", "stop a", "start b", "stop b"]
    assert events[8:] == ["prepare c", "prepared c", "start c", "stop c"]


def test_a_fault_costs_one_task_and_shows_its_cause(capfd):
    faults = "raises", "dies", "hangs"
    tasks = [*((f, "works") for f in faults), *(("works", f) for f in faults), ("works", "works")]
    results = [result for _, result in in_turns(faulty_task, tasks, len(tasks), 3)]
    assert results == [None] * 6 + ["figures"]
    printed = capfd.readouterr().err
    assert printed.count("ValueError") == printed.count("Timeout") == 2


def test_no_process_outlives_a_run_that_is_given_up():
    turns = in_turns(faulty_task, [("works", "works")] * 3, 3, 60)
    next(turns)
    assert len(multiprocessing.active_children()) == 2
    turns.close()
    assert not multiprocessing.active_children()
