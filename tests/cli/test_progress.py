import re

from megatron_ext.cli.shared.progress import ProgressDisplay


def run_two_tasks():
    with ProgressDisplay() as progress:
        assert list(progress.track("[bold]copy", "abc")) == ["a", "b", "c"]
        for step in range(1, 5):
            progress.show("train", f"step {step}", None, milestone=step // 2)


def test_a_log_gets_a_line_per_milestone_and_one_at_the_end(capsys):
    run_two_tasks()
    assert capsys.readouterr() == ("", "[bold]copy: 100%\nstep 2\nstep 4\n")


def test_a_terminal_gets_bars_and_keeps_only_the_finished_lines(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    run_two_tasks()
    printed = capsys.readouterr()
    assert printed.out == "" and "[bold]copy: 100%\n" in printed.err and "step 2\n" not in printed.err
    assert re.search("step 4 .*━", printed.err)
