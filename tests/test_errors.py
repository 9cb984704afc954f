"""A user's mistake gets a short message, a bug keeps its traceback, and DIRGEO_DEBUG=1 shows every one."""

import os

from megatron_ext.cli.main import main

RUN = "--dirgeo-site none --train-iters 1"


def test_a_bug_of_ours_is_not_blamed_on_the_flags(train):
    def break_dirgeo():
        from megatron_ext.compat import prepare_megatron

        prepare_megatron()
        from megatron_ext.training import configure

        configure.check_saving = lambda args: int("a bug")

    outcome = train.start(RUN, before=break_dirgeo)[0].wait()
    assert outcome.failed and "Traceback" in outcome.log and "Megatron refuses" not in outcome.log


def test_the_launch_script_shows_where_megatron_refused(train):
    flags = RUN, "--num-query-groups 3"
    assert "Megatron refuses these flags" in train.refusal(*flags)
    debug = {"before": lambda: os.environ.update(DIRGEO_DEBUG="1")}
    outcome = train.start(*flags, **debug)[0].wait()
    assert "Traceback" in outcome.log and "megatron/training/" in outcome.log


def test_a_command_shows_the_cause_only_when_asked(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text("{")
    command = ["edit", str(tmp_path), str(tmp_path / "out"), "--site", "value-full"]
    assert main(command) == 1 and "Traceback" not in capsys.readouterr().err
    monkeypatch.setenv("DIRGEO_DEBUG", "1")
    assert main(command) == 1 and "JSONDecodeError" in capsys.readouterr().err
