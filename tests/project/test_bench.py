"""The benchmark's cases, checks and reports. Nothing here asserts a time."""

import json
import math

import mlx.core as mx
import pytest

import mlx_indexing as mi
from mlx_indexing import bench
from mlx_indexing._ext import _testing
from mlx_indexing.bench import guards, host, recurrent_layers, serving
from mlx_indexing.bench.case import Case, Job, Variant
from mlx_indexing.bench.measure import Result, measure
from mlx_indexing.bench.report import summarise
from tests.support.peers import uncompiled
from tests.table import BY_NAME


@pytest.mark.parametrize("op", bench.OPS)
def test_each_op_agrees_with_a_peer(op):
    case = next(case for case in bench.CASES if case.op == op and case.size == "small")
    result = measure(case, ["mlx", "numpy"], seed=1, budget=0)
    assert (result.failure, result.peer_errors) == (None, {})
    assert result.fastest_peer


def test_every_op_has_a_case():
    assert BY_NAME.keys() <= set(bench.OPS)


def test_a_wrong_result_fails_the_run(monkeypatch, capsys):
    def wrong(draw):
        return Job((draw.values(100),), ours=mi.cumprod, mlx=mx.cumsum)

    monkeypatch.setattr(bench, "CASES", [Case("cumsum", "small", Variant(), wrong)])
    assert bench.main(["--seconds", "0"]) == 1
    assert "FAILED cumsum small: our result agrees with no peer's" in capsys.readouterr().out


def test_the_seed_decides_the_shapes():
    case = next(case for case in bench.CASES if case.size == "small")
    first, again, other = (case.job(seed).inputs[0].shape for seed in (1, 1, 2))
    assert first == again != other


def test_summary_takes_the_fastest_peer_of_each_case():
    summary = summarise(
        [
            Result("a", "small", "", seconds={"ours": 1, "mlx": 16, "jax": 2}, copy_seconds=1),
            Result("a", "large", "", seconds={"ours": 1, "mlx": 8, "jax": 9}, copy_seconds=1),
            Result("a", "tiny", "", seconds={"ours": 3, "mlx": 2}),
            Result("b", "small", "", seconds={"ours": 1, "mlx": 99}, failure="wrong"),
        ]
    )
    assert summary["overall"] == pytest.approx(
        {"cases": 2, "vs_fastest": 4, "vs_mlx": math.sqrt(128), "slower": 0}
    )
    assert [means["vs_fastest"] for means in summary["peers"].values()] == pytest.approx([2, 8])
    assert summary["worst"][0] == {"case": "a small", "peer": "jax", "speedup": 2}
    assert summary["tiny_cost"] == {"a tiny": 1.5}


def test_summary_lists_the_cases_that_miss():
    def result(op, variant="", **seconds):
        return Result(op, "small", variant, seconds={"ours": 4, **seconds}, eval_seconds=1)

    summary = summarise(
        [
            result("near eval", mlx=8, numpy=1.9),
            result("peer", "width=4 backward", mlx=8, numpy=2),
            result("stock", mlx=3),
            result("fine", "backward", mlx=32),
        ]
    )
    assert [row["case"] for row in summary["slower_than_mlx"]] == ["stock small"]
    assert [row["speedup"] for row in summary["slower_than_peer"]] == [0.5, 0.75]
    assert (summary["backward"]["cases"], summary["backward"]["vs_fastest"]) == (
        2,
        pytest.approx(2),
    )


@pytest.mark.parametrize(
    ("through", "expected"),
    [
        ("mi", ("ours", False, False)),
        ("patch", ("mlx", True, False)),
        ("compile", ("ours", False, True)),
    ],
)
def test_each_interface_is_the_one_timed(through, expected, monkeypatch):
    calls, stock = [], mx.cumsum

    def noting(name):
        def cumsum(a):
            calls.append((name, mx.cumsum is not stock, not mi._ext.is_ready(a)))
            return mi.cumsum(a)

        return cumsum

    def builder(draw):
        return Job((draw.values(100),), ours=noting("ours"), mlx=noting("mlx"))

    monkeypatch.setattr(bench, "CASES", [Case("cumsum", "small", Variant(), builder)])
    assert bench.main(["--seconds", "0", "--through", through]) == 0
    assert (calls[0], calls[-1]) == (expected, ("mlx", False, False))


def test_table_and_json(tmp_path, capsys):
    path = tmp_path / "results.json"
    options = ["--sizes", "tiny,small", "--peers", "mlx", "--seconds", "0", "--json", str(path)]
    assert bench.main(["gather_2d", *options]) == 0
    cases = json.loads(path.read_text())["cases"]
    assert [(case["size"], list(case["seconds"])) for case in cases] == [
        ("tiny", ["ours", "mlx"]),
        ("small", ["ours", "mlx"]),
    ]
    assert "2/2 gather_2d" in capsys.readouterr().out


def test_serving_is_timed_stock_and_patched(monkeypatch, capsys):
    for name, value in (("REQUESTS", 3), ("VOCABULARY", 640), ("SECONDS", 0)):
        monkeypatch.setattr(serving, name, value)
    ours, make_requests = [], serving._requests

    def requests(*arguments):
        made = make_requests(*arguments)
        ours.append(type(made["samplers"][0]).__module__.startswith("mlx_indexing"))
        return made

    monkeypatch.setattr(serving, "_requests", requests)
    serving.report(seed=0, with_model=False)
    assert ours == [False, True] * 2
    assert len(capsys.readouterr().out.splitlines()) == 6


def test_the_guards_are_timed_both_ways_and_put_back(monkeypatch, capsys):
    monkeypatch.setattr(guards, "ROUNDS", 1)
    guards.report(with_models=False)
    assert "item of a computed array" in capsys.readouterr().out

    def raises():
        try:
            mi.take(mx.arange(2), mx.array([1]) + 1).item()
        except IndexError:
            return True
        return False

    assert guards.with_and_without_guards(raises) == (True, False)
    # What slipped past the guards is left for the next read.
    with pytest.raises(IndexError):
        mx.eval()
    assert raises()


def test_the_hosts_time_is_measured_and_the_cpu_kernels_put_back(monkeypatch, capsys):
    monkeypatch.setattr(host, "ROUNDS", 1)
    monkeypatch.setattr(host, "CALLS_PER_ROUND", 2)
    before = _testing.plans_made()
    assert bench.main(["--host"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == len(host.CALLS) + 2
    assert _testing.plans_made() > before
    assert mi.cumsum([1, 2], stream=mx.cpu).tolist() == [1, 3]


def test_the_recurrent_layers_are_measured_stock_and_patched(monkeypatch, capsys):
    tokens = dict.fromkeys(recurrent_layers.TOKENS, 40)
    for name, value in {"HIDDEN": 32, "TOKENS": tokens, "SECONDS_PER_CASE": 0}.items():
        monkeypatch.setattr(recurrent_layers, name, value)
    with uncompiled():
        assert bench.main(["--recurrent"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 9
    *_, stock_memory, patched_memory = rows[1]
    assert float(patched_memory.rstrip(" |")) < float(stock_memory)


def test_chart(tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "chart.svg"
    assert (
        bench.main(["gather_2d", "--sizes", "small", "--seconds", "0", "--chart", str(path)]) == 0
    )
    assert "gather_2d" in path.read_text()


@pytest.mark.parametrize(
    "arguments", ["tak", "--sizes medium", "--chart chart.txt", "nonzero --sizes tiny", "--seed -1"]
)
def test_bad_arguments_stop_before_measuring(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench.main(arguments.split())
    assert capsys.readouterr().out == ""
