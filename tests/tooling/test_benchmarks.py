"""The benchmark's command, its results and its pages. Times are made up here: none is measured."""

import dataclasses
import shutil
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as command
from benchmarks.cases import catalog
from benchmarks.harness import records, source, workers
from benchmarks.harness.records import OUR_XLA, OURS, Result, Setting, Task
from benchmarks.report import pages, published

VERSIONS = dict.fromkeys(["jax", *published.PEER_PACKAGES, *published.OWN_PEERS.values()], "1.0")


def test_the_pages_are_what_the_results_give():
    stale = [path.name for path, text in pages.generate().items() if path.read_text() != text]
    assert not stale, "run `python -m benchmarks.report`"


def test_the_results_hold_nothing_but_the_current_run():
    assert published.read_on_cpu().keys() <= set(catalog.ON_CPU)
    files = set(published.FOLDER.iterdir()) - {published.SEPARATE_RUNS, published.ON_CPU}
    assert sum(len(path.read_text().splitlines()) for path in files) == len(published.read())


def stand_in(task, peers):
    """Ours take 10 and 20. The best peers take 20 and 60, and the wall clock twice that."""

    def result(role, *times):
        return Result(role, list(times), [2 * t for t in times], [0, 5e6][-len(times) :], 0)

    if task.op == "steps":
        flax = {OURS: result("ours", 5e3), "plain Flax": result("peer", 8e3)}
        torch = {"torch": result("peer", 30e3), "torch.compile": result("peer", 20e3)}
        return torch if catalog.package(task.case) else flax
    ours = dataclasses.replace(result("ours", 10, 20), kernels=[["gather", 20]])
    if task.op == "first_steps":
        return {OURS: Result("ours", wall_us=[2e6, 30e6, 4e6])}
    if task.op == "routes":
        first, *others = catalog.CASES[task.op][task.case].names
        return {first: ours} | dict.fromkeys(others, result("ours", 10, 30))
    if task.op in catalog.VARIATIONS:
        return dict.fromkeys(catalog.CASES[task.op][task.case].cases, ours)
    others = {"one": result("peer", 20, 90), "two": result("peer", 30, 60)}
    others |= {OUR_XLA: result("peer", 50, 120)}
    return {OURS: ours, **(others | {"floor": result("limit", 1, 1)} if peers else {})}


@dataclasses.dataclass
class Machine:
    card: str = "A card"
    versions: dict = dataclasses.field(default_factory=VERSIONS.copy)
    asked: list = dataclasses.field(default_factory=list)
    failures: dict = dataclasses.field(default_factory=dict)  # by case, each happening once
    more: dict = dataclasses.field(default_factory=dict)  # results, by case

    def setting(self, commit):
        return Setting(self.card, self.versions, commit or "abc", source.digest())

    def side_by_side(self, _, jobs, *options):
        for task, peers in jobs:
            self.asked.append(task)
            results = stand_in(task, peers) | self.more.get(task.case, {})
            yield workers.Outcome((task, peers), results, self.failures.pop(task.case, None), 0, 0)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Measures nothing, and has copies of the pages and no results."""
    machine = Machine()
    monkeypatch.setattr(workers, "side_by_side", machine.side_by_side)
    monkeypatch.setattr(command, "_setting", machine.setting)
    monkeypatch.setattr(command, "_default_jobs", lambda: 8)
    for folder in ("docs", "results"):
        (tmp_path / folder).mkdir()
    for page in pages.PAGES:
        shutil.copy(pages.ROOT / page, tmp_path / page)
    monkeypatch.setattr(pages, "ROOT", tmp_path)
    monkeypatch.setattr(published, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(catalog, "ON_CPU", [])
    monkeypatch.chdir(tmp_path)
    return machine


def run(line):
    command.main(line.split())


def page(name="docs/benchmarks.md"):
    return (pages.ROOT / name).read_text()


def test_each_pass_has_its_own_best_peer(machine, capsys):
    run("--op deform_conv --case edvr --kernels")
    printed = capsys.readouterr().out
    assert (
        "| edvr | 10 / 20 | 20 / 90 | 30 / 60 | 50 / 120 | 1 / 1 | 2.00x / 3.00x | 2.00x / 3.00x |"
        in printed
    )
    assert "edvr: gather 20" in printed


def test_a_peer_with_no_gradients_counts_only_forward(machine, capsys):
    machine.more["plane-cubic"] = {"CuPy": Result("peer", [15], [30])}
    run("--case plane-cubic")
    assert "| 15 | 1.50x / 3.00x |" in capsys.readouterr().out


def test_a_run_is_published_without_a_gpu(machine, monkeypatch):
    run("--all --json kept --commit 123abcd")
    assert machine.asked == list(catalog.PUBLISHED)
    monkeypatch.setattr(command, "_setting", None)
    pages.main(["kept"])
    readme = page("README.md")
    assert "| `deform_conv`, batch 2 | 2.00x / 3.00x | 2.00x / 3.00x | one, two |" in page()
    assert "| `deform_conv` | 2.00x | 3.00x |" in readme
    assert "| ConvNeXt-T | bfloat16 | 10.0 ms | 16.0 ms (1.60x) | 40.0 ms (4.00x) |" in readme
    assert "A card" in readme and "commit 123abcd" in page()
    assert "| not measured" not in readme + page() and "No measured case loses." in page()
    assert "| `warp` | 5.00x / 6.00x | 5.00x / 6.00x | 5.00x |" in page()
    assert "| rcnn-c3 | fused | 10 / 20 | columns 1.00x / 1.50x |" in page()
    assert "| ResNet-50 with DCNv2 | jaxdeform | 2.0 s | 30.0 s | 4.0 s |" in page()
    assert "3.00x" in ElementTree.fromstring(page(pages.CHART)).itertext()
    assert all(path.read_text() == text for path, text in pages.generate().items())


def test_one_op_is_measured_again_without_the_others(machine):
    run("--all --write")
    before = published.read()
    machine.more["fpn"] = {"two": Result("peer", [5, 60], [50, 120])}
    run("--all --op upsample_nearest --write --commit newer")
    after = published.read()
    assert {task.op for task in before if after[task] != before[task]} == {"upsample_nearest"}
    assert "| fpn | float32 | 0.50x / 3.00x | 2.00x / 3.00x | two |" in page()
    assert "commit abc" in page() and "commit newer" in page()


def test_the_readme_has_the_cost_over_an_ordinary_convolution(machine):
    for case in catalog.CONVOLUTIONS[0].cases:
        ordinary = Result("limit", [1, 20 if case == "edvr" else 5], [2, 10])
        machine.more[case] = {"ordinary convolution": ordinary}
    run("--all --op deform_conv --write")
    readme = page("README.md")
    assert "takes 3.4 times as long" in readme and "from 1.0 to 4.0 times" in readme


def test_a_mean_needs_all_of_its_cases(machine):
    run("--all --case batch2-c4 --write")
    assert "| `deform_conv`, batch 2 | not measured | not measured |" in page()
    assert "| `deform_conv` | not measured | not measured |" in page("README.md")


def test_a_failed_peer_is_reported(machine):
    machine.more["fpn"] = {"two": Result("peer", failure="It broke.")}
    run("--case fpn --write")
    assert "- upsample_nearest fpn bfloat16, two (not timed): `It broke.`" in page()
    assert "| 2.00x / 4.50x |" in page()


@pytest.mark.parametrize(
    ("card", "dtype", "counts"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", True),
        ("NVIDIA H100 80GB HBM3", "float32", False),
        ("NVIDIA L4", "bfloat16", False),
    ],
)
def test_a_separate_run_counts_only_in_its_conditions(card, dtype, counts, machine, capsys):
    machine.card = card
    run(f"--case dcnv4-s1 --dtype {dtype}")
    assert ("DCNv4's CUDA, separate run" in capsys.readouterr().out) == counts


def test_a_failed_case_is_named_and_tried_again(machine, tmp_path):
    machine.failures = {"fpn": "It broke.", "yolo": "CUDA_ERROR_OUT_OF_MEMORY"}
    with pytest.raises(SystemExit, match=r"left out:\s+upsample_nearest fpn bfloat16$"):
        run("--op upsample_nearest --json kept")
    assert list(records.read([tmp_path / "kept"])) == [Task("upsample_nearest", "yolo", "bfloat16")]
    run("--op upsample_nearest --json kept")
    assert [task.case for task in machine.asked] == ["fpn", "yolo", "yolo", "fpn"]


def test_figures_without_peers_are_not_published_nor_taken_for_whole(machine, capsys):
    run("--case fpn --no-peers --json kept")
    with pytest.raises(SystemExit):
        pages.main(["kept"])
    assert "without its peers" in capsys.readouterr().err
    run("--case fpn --json kept")
    assert len(machine.asked) == 2


def test_figures_from_elsewhere_are_refused(machine, monkeypatch, capsys):
    run("--case fpn --json kept")
    machine.card = "Another"
    with pytest.raises(SystemExit):
        run("--case fpn yolo --json kept")
    assert "from A card" in capsys.readouterr().err
    monkeypatch.setattr(source, "digest", lambda: "another")
    with pytest.raises(SystemExit):
        run("--case fpn --json kept")
    assert "from other code" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--all --no-peers", "takes the place of"),
        ("--write --op normalize --no-peers", "without its peers"),
        ("--write --op normalize", "without deformops"),
        ("--write --op normalize --dtype float16", "publish none of these"),
        ("--op normalize --case edvr", "none of these ops"),
        ("--capability ampere", "must look like"),
        ("--jobs 0", "must be positive"),
    ],
)
def test_a_bad_command_is_refused_before_anything_is_measured(line, message, machine, capsys):
    del machine.versions["deformops"]
    with pytest.raises(SystemExit):
        run(line)
    assert message in capsys.readouterr().err
    assert not machine.asked
