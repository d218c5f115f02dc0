"""The benchmark's processes work side by side, take turns alone, and fail alone."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

from benchmarks.harness.workers import side_by_side

TICK = "import sys, time\nwhile True: open(sys.argv[1], 'a').write('c'); time.sleep(0.005)"


def logging_task(task, alone):
    """One task and its child write all the time, until the other has had its turn."""
    log, role = task

    def write(event):
        with log.open("a") as file:
            file.write(event)

    if role == "busy":
        subprocess.Popen([sys.executable, "-c", TICK, log])
        while "]" not in log.read_text():
            write("b")
            time.sleep(0.005)
        return "resumed"
    while not {"b", "c"} <= set(log.read_text()):
        time.sleep(0.005)
    with alone():
        write("[")
        time.sleep(0.1)
        write("]")
    return "timed"


def faulty_task(task, alone):
    faults = {
        "raises": lambda: int("a wrong result"),
        "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "hangs": threading.Event().wait,
        "works": lambda: "figures",
    }
    beside, in_turn = task
    faults[beside]()
    with alone():
        return faults[in_turn]()


def test_nothing_runs_beside_a_turn(tmp_path):
    log = tmp_path / "log"
    log.touch()
    outcomes = side_by_side(logging_task, [(log, "busy"), (log, "timed")], 2, 60)
    assert sorted(outcome.value for outcome in outcomes) == ["resumed", "timed"]
    assert "[]" in log.read_text()


def test_a_fault_costs_one_task_and_says_why():
    reasons = {"raises": "a wrong result", "dies": "status -9", "hangs": "out of time"}
    faulty = {
        t: why for fault, why in reasons.items() for t in [(fault, "works"), ("works", fault)]
    }
    outcomes = {o.task: o for o in side_by_side(faulty_task, [*faulty, ("works", "works")], 7, 3)}
    assert outcomes["works", "works"].value == "figures"
    for task, why in faulty.items():
        assert why in outcomes[task].failure


def test_a_slow_task_holds_up_no_other_and_does_not_outlive_the_run():
    outcomes = side_by_side(faulty_task, [("hangs", "works"), *[("works", "works")] * 2], 2, 60)
    assert [next(outcomes).value for _ in range(2)] == ["figures"] * 2
    assert len(multiprocessing.active_children()) == 1
    outcomes.close()
    assert not multiprocessing.active_children()
