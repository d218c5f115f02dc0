"""The CPU's benchmark, on small cases. Its times are not judged."""

import dataclasses

import pytest

from benchmarks import cpu
from benchmarks.cases import catalog, sampling
from benchmarks.harness.records import OURS, WHOLE_BATCH, Record, Result, Setting
from benchmarks.report import tables
from tests.support.harness import ON_GPU

on_cpu = pytest.mark.skipif(ON_GPU, reason="runs in the suite without a GPU")


class Misaligned(sampling.Warp):
    def torch(self, x, grid):
        return super().torch(x, 0.9 * grid)


@on_cpu
@pytest.mark.thorough
def test_torch_is_checked_and_timed_in_both_layouts():
    pytest.importorskip("torch")
    results = cpu.measure_case(sampling.Warp((64, 6, 7, 3)))
    assert list(results) == [OURS, "jax.scipy", "torch", "torch, channels last", WHOLE_BATCH]
    assert results["torch"].error < 1e-5 and len(results["torch"].wall_us) == 2
    assert results[WHOLE_BATCH].memory_bytes[0] > results[OURS].memory_bytes[1]
    with pytest.raises(ArithmeticError, match="torch is wrong"):
        cpu.measure_case(Misaligned((64, 6, 7, 3)))


def test_the_table_has_each_pass_beside_its_fastest_peer():
    first, second, third = catalog.ON_CPU[:3]
    ours = {
        OURS: Result("ours", [1000, 1000], [1000, 4000], memory_bytes=[1e6, 2e6]),
        WHOLE_BATCH: Result("limit", memory_bytes=[9e6]),
    }
    peers = {
        "a": Result("peer", [700, 3000], [500, 9000]),
        "b": Result("peer", [600, 4000], [800, 8000]),
    }
    record = Record(first, True, Setting("A CPU", {}, "abc", ""), ours | peers)
    alone = dataclasses.replace(record, task=second, results=ours)
    table = tables.on_cpu({first: record, second: alone}, [first, second, third])
    assert f"| {first.case} | 1.0 / 4.0 | 0.5 / 8.0 | 0.50x / 2.00x | 0.60x / 3.00x |" in table
    assert f"| {second.case} | 1.0 / 4.0 |  |  |  | 1 / 2 | 9 |" in table
    assert f"| {third.case} | not measured |" in table and table.endswith("A CPU, commit abc.")
