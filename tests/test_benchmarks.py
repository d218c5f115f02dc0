"""The benchmark's checks, its command and its tables. Times are made up here: none is measured."""

import pickle
import shutil
import types

import pytest

from benchmarks import __main__ as command
from benchmarks import figures, measure, memory_bound, report, steps, tables, workers
from benchmarks.contenders import Jax, Pass


@pytest.fixture
def problem(kernels, monkeypatch):
    monkeypatch.setattr(Pass, "kernel_times", lambda _: [("first", 2.0), ("second", 3.0)])
    fpn = memory_bound.UPSAMPLE["fpn"]
    return memory_bound.Case((1, 3, 5, 8), fpn.op, fpn.jax_numpy).problem("float32")


def test_a_case_is_checked_and_then_timed(problem):
    results = measure.prepare(problem, "float32", ["peer"])()
    assert list(results) == ["jaxdeform", "jax.numpy", "our XLA", "copy floor"]
    assert results["jaxdeform"].microseconds == [5, 5]
    # 480 bytes in and 1920 out, each way.
    assert results["copy floor"].microseconds == pytest.approx([2400 / 3e6, 4800 / 3e6])
    assert pickle.loads(pickle.dumps(results)) == results


def test_quoted_times_count_only_on_their_card(problem, monkeypatch):
    problem.quoted["elsewhere"] = (7, 8)
    time, card = measure.prepare(problem, "float32", ["peer"]), types.SimpleNamespace()
    monkeypatch.setattr(measure.jax, "devices", lambda: [card])
    card.device_kind = "NVIDIA H100 80GB HBM3"
    assert time()["elsewhere"].microseconds == [7, 8]
    card.device_kind = "NVIDIA L4"
    assert "elsewhere" not in time()


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_result_is_never_timed(problem, factor):
    problem.others["sloppy"] = Jax("peer", lambda x: factor * memory_bound.doubled(x))
    with pytest.raises(ArithmeticError, match="sloppy is wrong"):
        measure.prepare(problem, "float32", ["peer"])


@pytest.fixture
def measured(monkeypatch, tmp_path):
    """The tasks that the command has asked for. Ours take 10 and 20, and the peer's 20 and 60."""
    asked = []

    def in_turns(_, tasks, jobs, timeout):
        for task in tasks:
            asked.append(task)
            ours = measure.Result("ours", [10, 20], [0, 5e6], 0, [("gather", 20)])
            results = {"jaxdeform": ours, "peer": measure.Result("peer", [20, 60], [0, 9e6], 0, [])}
            yield task, {"jaxdeform": steps.Result(1, 2, 3e6)} if task.op == "steps" else results

    monkeypatch.setattr(workers, "in_turns", in_turns)
    monkeypatch.setattr(command, "_setting", lambda: "A card")
    shutil.copy(report.PAGE, tmp_path)
    monkeypatch.setattr(report, "PAGE", tmp_path / report.PAGE.name)
    monkeypatch.chdir(tmp_path)
    return asked


def run(line):
    command.main(line.split())


def test_a_row_holds_the_speed_ups(measured, capsys):
    run("--op deform_conv --case edvr --kernels")
    printed = capsys.readouterr().out
    assert "| edvr | 10 / 20 | 20 / 60 | 2.00x / 3.00x | 0 / 5 | 0 / 9 |" in printed
    assert "edvr: gather 20" in printed


def test_one_command_writes_every_table_and_measures_each_row_once(measured, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    run("--all --json kept")
    rows = [task[:4] for task in measured]
    assert len(set(rows)) == len(rows)
    assert ("deform_conv", "edvr", "bfloat16", "8.0") in rows

    monkeypatch.setattr(command, "_setting", None)  # no GPU is needed to write
    run("--all --json kept --write")
    assert len(measured) == len(rows)
    assert all(report.read(key).endswith("\n\nA card.") for key in report.markers())
    assert {table.op for table in tables.published()} == {*tables.CASES, "summary"}
    assert "3.0x" in (tmp_path / "speed.svg").read_text()


def test_a_failed_case_is_named_and_tried_again(measured, monkeypatch, capsys):
    page, working = report.PAGE.read_text(), workers.in_turns

    def failing(*args):
        return ((task, None if task.case == "fpn" else r) for task, r in working(*args))

    monkeypatch.setattr(workers, "in_turns", failing)
    with pytest.raises(SystemExit, match="upsample_nearest bfloat16, fpn"):
        run("--op upsample_nearest normalize --json kept --write")
    printed = capsys.readouterr().out
    assert "ssd-conv4" in printed and "yolo" not in printed
    assert report.PAGE.read_text() == page

    monkeypatch.setattr(workers, "in_turns", working)
    measured.clear()
    run("--op upsample_nearest normalize --json kept")
    assert [task.case for task in measured] == ["fpn"]


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [
        (figures, "_source_digest", "from other code"),
        (command, "_setting", "from A card, not from"),
    ],
)
def test_figures_from_elsewhere_are_refused(module, name, message, measured, monkeypatch, capsys):
    run("--case fpn --json kept")
    monkeypatch.setattr(module, name, lambda: "another")
    with pytest.raises(SystemExit):
        run("--case fpn yolo --json kept")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--all --dtype float16", "takes the place of"),
        ("--write --case edvr", "needs every case"),
        ("--write --op normalize --dtype float16", "no place for this table"),
        ("--op normalize --case edvr", "none of these ops"),
        ("--jobs 0", "must be positive"),
    ],
)
def test_a_bad_command_is_refused_before_anything_is_measured(line, message, measured, capsys):
    with pytest.raises(SystemExit):
        run(line)
    assert message in capsys.readouterr().err
    assert not measured
