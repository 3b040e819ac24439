"""Tables and reports, from sweep directories that are filled in by hand."""

import csv
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import claimed
from scipy import stats

from raysegda import api
from raysegda.cli.sweeps import print_sweep
from raysegda.errors import InputError
from raysegda.report.significance import effects, paired_gap, rankings
from raysegda.runs.directory import Decision, Record
from raysegda.sweep.directory import SweepDirectory
from raysegda.sweep.state import Choice

NASTY = "=<b>&_%|x$^{\\日"


def filled(tmp_path, tiny, text, scores):
    """`scores` has the mIoU and the label-free score of the first trials, which are finished."""
    (tmp_path / "sweep.yaml").write_text(f"base: [prn, laptop]\nsettings: {{data.val: v}}\n{text}")
    sweep, directory = api.plan_sweep(tmp_path / "sweep.yaml"), SweepDirectory(tmp_path / "out")
    directory.describe(sweep, sweep.planned, {"mlflow_run_id": "p", "mlflow_url": "http://m"}, True)
    runs = [claimed(directory.trial(trial.name).path, "prn", tiny) for trial in sweep.trials]
    for run, (miou, free) in zip(runs, scores, strict=False):
        metrics = {"val/miou": miou, "val/iou/road": miou + 1, "label_free/combined": free}
        run.append(Record(1200, 0, metrics))
        run.finish(1200, miou, {"road": miou + 1}, "sha")
    return directory, runs


def written(directory):
    state = api.report(directory.path).state
    return state, {path.name: path.read_text() for path in directory.path.glob("*.*")}


@pytest.fixture
def broken_off(tmp_path, tiny):
    text = f"seeds: [0, 1]\nspace: {{model.encoder: ['{NASTY}', b, c]}}"
    directory, runs = filled(tmp_path, tiny, text, [(40.0, 1.0), (44.0, 2.0)])
    runs[2].append(Record(300, 0, {"val/miou": 99.0}))
    runs[2].add_decision(Decision(300, 99.0, go_on=False))
    runs[3].error.write_text("<script>broken")
    runs[4].note_progress(77, 1.0)
    return directory


def test_report_of_a_broken_off_sweep_scores_only_finished_trials(broken_off):
    state, read = written(broken_off)
    assert state.best.name == "000-seed1"
    trials = list(csv.DictReader(read["trials.csv"].splitlines()))
    assert [(row["status"], row["steps"]) for row in trials] == [
        *[("finished", "1200")] * 2,
        *[("stopped", "300"), ("failed", "0"), ("unfinished", "77"), ("pending", "0")],
    ]
    table = list(csv.DictReader(read["table.csv"].splitlines()))
    assert [row["miou"] for row in table] == ["42.0", "", ""]
    assert float(table[0]["miou_sd"]) == pytest.approx(8**0.5)
    assert table[0]["model.encoder"] == trials[0]["model.encoder"] == f"'{NASTY}"
    assert r"=\<b\>\&\_%\|x\$^{\\日 | 42.00 ± 2.83 | 2" in read["table.md"]
    assert r"=\textless{}b\textgreater{}\&\_\%\textbar{}x\$" in read["table.tex"]
    assert NASTY not in read["report.html"]
    assert "&lt;script&gt;broken" in read["report.html"]
    assert "99.0" not in read["table.md"] + read["table.tex"] + read["table.csv"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_alone_and_inside_a_document(broken_off):
    written(broken_off)
    paper = r"\documentclass{article}\begin{document}\input{table}After.\end{document}"
    (broken_off.path / "paper.tex").write_text(paper)
    for name in ("table", "paper"):
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", name]
        done = subprocess.run(command, cwd=broken_off.path, capture_output=True)
        assert done.returncode == 0, done.stdout


def test_grid_marks_noise_cites_the_paper_and_ranks_the_criteria(tmp_path, tiny):
    text = """seeds: [0, 1, 2]
space: {mic.weight: [1, 2], contrast.weight: [1, 2]}
published: {source: a paper, figures: [{mic.weight: 2, contrast.weight: 1, miou: 71.3}]}"""
    # Seeds differ by far more than settings. Only pairing shows that the second cell is worse.
    mious = [30, 40, 50, 29, 39.1, 48.9, 31, 37, 50, 10, 11]
    free = [3, 5, 8, 2, 5, 9, 4, 6, 7, 1, 1]
    state, read = written(filled(tmp_path, tiny, text, list(zip(mious, free, strict=True)))[0])
    assert r"| 1 | 40.00 ± 10.00 (3) \* | 39.00 ± 9.95 (3) |" in read["table.md"]
    assert r"| 2 | 39.33 ± 9.71 (3) \~ \[71.3\] |" in read["table.md"]
    verdicts = [row["verdict"] for row in csv.DictReader(read["table.csv"].splitlines())]
    assert verdicts == ["best", "beyond noise", "within noise", "within noise"]
    (ranking,) = rankings(state)
    assert ranking.correlation == pytest.approx(stats.spearmanr(mious, free).statistic)
    assert (ranking.pick, ranking.lost) == ("001-seed2", pytest.approx(1.1))
    assert read["report.html"].count("data:image/png") == 4


@pytest.mark.parametrize("seed", range(10))
def test_significance_is_the_paired_t_test(seed):
    rng = np.random.default_rng(seed)
    leading = rng.normal(50, 3, 2 + seed % 4)
    scores = leading + rng.normal(-1, 0.6, len(leading))
    gap = paired_gap(dict(enumerate(scores)) | {99: 0}, dict(enumerate(leading)))
    interval = stats.ttest_rel(scores, leading).confidence_interval()
    assert (gap.mean - gap.margin, gap.mean + gap.margin) == pytest.approx(interval)
    assert paired_gap({0: 1}, {0: 2}).significance == "noise unknown"


def test_label_free_choice_says_so_and_never_takes_a_collapsed_model(tmp_path, tiny):
    text = "select: combined\nspace: {mic.weight: [1, 2]}"
    directory, runs = filled(tmp_path, tiny, text, [(60.0, 0.0)])
    assert written(directory)[0].best is None
    runs[1].append(Record(1200, 0, {"val/miou": 20.0, "label_free/combined": 5.0}))
    runs[1].finish(1200, 20.0, {}, "sha")
    state, read = written(directory)
    assert state.best.name == "001-seed0"
    assert all("without target labels" in read[n] for n in ("table.md", "table.tex", "report.html"))


def test_winner_is_a_seed_of_the_setting_with_the_best_mean(tmp_path, tiny):
    scores = [(miou, 1.0) for miou in (53, 20, 21, 50, 52, 51)]
    directory, _ = filled(tmp_path, tiny, "seeds: [0, 1, 2]\nspace: {mic.weight: [1, 2]}", scores)
    state, read = written(directory)
    assert [t.name for t in state.ranked[:4]] == [
        "001-seed1",
        "001-seed2",
        "001-seed0",
        "000-seed0",
    ]
    assert "mIoU 52.00 (its setting: 51.00 ± 1.00, 3 seeds)" in read["report.html"]

    directory.keep(Choice("000-seed2", "my own rule", {}))
    state, read = written(directory)
    assert state.best.name == "000-seed2" and "Chosen by my own rule" in read["table.md"]


def test_missed_classes_and_seen_labels_are_named_wherever_the_score_is(tmp_path, tiny, capsys):
    directory, runs = filled(tmp_path, tiny, "space: {mic.weight: [1, 2]}", [(49.9, 1), (9, 1)])
    runs[0].finish(1200, 49.9, {"road": 99.8, "crack": 0.0}, "sha")
    runs[1].claim(replace(runs[1].experiment(), seen_val=3))
    print_sweep(api.report(directory.path))
    read = written(directory)[1]
    for text in (capsys.readouterr().out, read["report.html"], read["table.md"], read["table.tex"]):
        assert "crack (IoU 0.0)" in text and "not held out for 001" in text
        assert "never reach" not in text


def test_report_replaces_only_what_it_wrote(broken_off):
    (broken_off.path / "table.md").write_text("mine")
    with pytest.raises(InputError, match=r"table\.md is not one of raysegda's"):
        api.report(broken_off.path)
    (broken_off.path / "table.md").rename(broken_off.path / "mine.md")
    assert written(broken_off)[1]["table.tex"] == written(broken_off)[1]["table.tex"]
    (broken_off.path / "table.tex").write_text("polished")
    with pytest.raises(InputError, match=r"table\.tex has changed"):
        api.report(broken_off.path)
    assert (broken_off.path / "table.tex").read_text() == "polished"


@pytest.mark.slow
def test_work_of_a_report_grows_in_proportion_to_the_trials(tmp_path, tiny):
    """Counts the lines that run in the report's own code, which no load on the machine changes."""
    run = filled(tmp_path, tiny, "", [(40.0, 1.0)])[1][0]

    def lines_for(count):
        sweep = api.plan_sweep({"base": "prn", "space": {"model.init": [*map(str, range(count))]}})
        directory, lines = SweepDirectory(tmp_path / str(count)), []
        directory.describe(sweep, sweep.planned, {"mlflow_url": ""}, False)
        for trial in sweep.trials:
            shutil.copytree(run.path, directory.trial(trial.name).path)

        def trace(frame, *_):
            if Path(frame.f_code.co_filename).parent.name in ("report", "sweep"):
                lines.append(None)
                return trace
            return None

        sys.settrace(trace)
        try:
            api.report(directory.path)
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_for(24) < 4.2 * lines_for(6)


def test_source_score_gives_no_edge_over_trials_that_cannot_have_one(tmp_path, tiny):
    text = "select: combined\nspace: {mic.weight: [1, 2]}"
    directory, runs = filled(tmp_path, tiny, text, [(1.0, 0.0), (1.0, 0.0)])
    with_source = {"consistency": 40.0, "source": 90.0, "combined": 60.0}
    for run, free in zip(runs, [with_source, {"consistency": 50.0, "combined": 50.0}], strict=True):
        run.append(Record(1200, 0, {f"label_free/{name}": score for name, score in free.items()}))
    state = directory.state()
    assert [(t.name, t.score("combined")) for t in state.ranked] == [
        ("001-seed0", 50),
        ("000-seed0", 40),
    ]


def test_what_a_paper_needs_is_written_and_chance_is_no_finding(tmp_path, tiny):
    text = "seeds: [0, 1, 2]\nspace: {prn.source_weight: [1, 2], contrast.weight: [1, 2]}"
    rng = np.random.default_rng(0)
    mious = rng.normal(40, 0.3, (2, 2, 3)) + np.array([0, 5])[:, None, None] + [0, 9, 20]
    directory, _ = filled(tmp_path, tiny, text, [(miou, 1.0) for miou in mious.ravel().tolist()])
    state, read = written(directory)
    latex = read["table.tex"]
    assert r"$\lambda_2$ / $\lambda_1$ & 1 & 2 \\" in latex and "status" not in latex
    assert latex.count(r"\caption{") == latex.count(r"\label{tab:") == latex.count("\n\\toprule")
    assert (directory.path / "figures/sensitivity.pdf").read_bytes().startswith(b"%PDF")

    # The balanced design's sums of squares, written out.
    centred = mious - mious.mean()
    main = [centred.mean(axes, keepdims=True) for axes in ((1, 2), (0, 2), (0, 1))]
    noise = np.square(centred - sum(main)).sum() / 7
    expected = [min(2 * stats.f.sf(6 * np.square(m).sum() / noise, 1, 7), 1) for m in main[:2]]
    assert [effect.p for effect in effects(state)] == pytest.approx(expected)
    assert [effect.significance for effect in effects(state)] == ["beyond noise", "within noise"]


def test_few_trials_give_no_correlation_and_many_cells_a_wider_interval(tmp_path, tiny):
    scores = [(10.0 * n, float(n)) for n in range(1, 5)]
    state, _ = written(filled(tmp_path, tiny, "space: {mic.weight: [1, 2, 3, 4]}", scores)[0])
    assert rankings(state)[0].correlation is None
    own, leading = {0: 1.0, 1: 2.2, 2: 2.9}, {0: 2.0, 1: 3.0, 2: 4.0}
    interval = stats.ttest_rel([*own.values()], [*leading.values()]).confidence_interval(0.995)
    assert paired_gap(own, leading, 10).margin == pytest.approx((interval.high - interval.low) / 2)
