import sys

import pytest

from bench import report
from bench.store import Store
from tests.paths import ROOT

RUN = {"gpu": "Toy GPU", "cpu": "Toy", "threads": 2, "source": "abc", "commit": "1a2b"}
RUN |= {"date": "2027-01-02T09:00:00", "versions": {"torch": "2.11"}, "seconds": {"toy": 3}}


def saved(folder, seconds, run=RUN):
    """A results file with a row for each contender. None stands for a row that was not reached."""
    store, ids = Store(folder, run), {name: f"bench_x.py::test[{name}]" for name in seconds}
    store.expect("toy", {row_id: name for name, row_id in ids.items()})
    for name, value in seconds.items():
        figure = {"table": "detector", "case": "one", "contender": name, "seconds": value}
        if value:
            store.put("toy", ids[name], "passed", figures=[figure])
    return str(store.path)


def test_the_best_variant_counts_and_a_missing_one_is_marked(tmp_path):
    pytest.importorskip("matplotlib")
    first = saved(tmp_path / "a", {"fastdet": 0.002, "best: eager": 0.008, "best: compiled": None})
    second = saved(tmp_path / "b", {"fastdet": None, "best: compiled": 0.005})
    report.main([first])
    text = (tmp_path / "a/results.md").read_text("utf-8")
    assert "| one | 2 | 8 (4.0×) † |" in text
    assert "not reached: `bench_x.py::test[best: compiled]`" in text
    assert all(fact in text for fact in ("Toy GPU", "1a2b", "torch 2.11"))

    report.main([first, second, "--out", str(tmp_path / "both.md")])
    text = (tmp_path / "both.md").read_text("utf-8")
    assert "| one | 2 | 5 (2.50×) |" in text
    assert "not reached" not in text
    assert "(both-detector.svg)" in text
    assert (tmp_path / "both-detector.svg").exists()


def test_without_matplotlib_only_the_charts_are_lost(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "bench.chart", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    report.main([saved(tmp_path, {"fastdet": 0.002, "peer": 0.001})])
    text = (tmp_path / "results.md").read_text("utf-8")
    assert "| one | 2 | 1 (0.50×) |" in text
    assert ".svg" not in text


def test_files_of_different_cards_are_refused(tmp_path):
    files = [saved(tmp_path / x, {"fastdet": 0.002}, RUN | {"gpu": x}) for x in ("H100", "H200")]
    with pytest.raises(SystemExit, match="different hardware"):
        report.main(files)


def test_each_of_our_precisions_has_a_ratio_and_an_op_its_bytes(tmp_path):
    traffic = {"bytes_per_second": 2e9, "share_of_copy": 0.5}
    figures = [
        {"table": "nms", "case": "few", "contender": "fastdet", "seconds": 0.001, **traffic},
        *(
            {"table": "net", "case": "one", "contender": name, "seconds": seconds, "frames": 1}
            for name, seconds in [("fastdet fp32", 0.1), ("fastdet int16", 0.05), ("peer", 0.2)]
        ),
        {"table": "net", "case": "one", "contender": "not installed", "frames": 1},
    ]
    (store := Store(tmp_path, RUN)).put("toy", "a::b", "passed", figures=figures)
    report.main([str(store.path)])
    text = (tmp_path / "results.md").read_text("utf-8")
    assert "| one | 10 | 20 | 5 (2.00×, 4.0×) | absent |" in text
    assert "| few | 1 | 2 GB/s, 50% of a copy's |" in text


@pytest.mark.parametrize("path", sorted(ROOT.glob("bench/results/*.json")), ids=lambda x: x.name)
def test_stored_results_open(tmp_path, monkeypatch, path):
    monkeypatch.setattr(report, "_CHARTS", {})
    report.main([str(path), "--out", str(tmp_path / "out.md")])
    assert "## nms" in (tmp_path / "out.md").read_text("utf-8")
