import json
from typing import get_args

from megatron_ext.training.zero.config_file import TEXT_KEYS, ConfigFile
from tests.support.ranks import on_ranks


def test_a_quoted_name_stays_text_and_a_quoted_number_does_not(tmp_path):
    names = {"job_name": "007", "output_path": "2026"}, {"project": "true", "group": "1e5", "team": "auto"}
    config = {"tensorboard": {"enabled": "True", **names[0]}, "wandb": names[1], "steps_per_print": "10"}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    assert list(ConfigFile(path).rest.values()) == [True, "007", "2026", "true", "1e5", "auto", 10]


def test_every_key_that_deepspeed_reads_as_free_text_is_known():
    def text_keys():
        from deepspeed.monitor import config as monitors

        sections = monitors.DeepSpeedMonitorConfig.model_fields.values()
        fields = (item for section in sections for item in section.annotation.model_fields.items())
        return {name for name, field in fields if str in (field.annotation, *get_args(field.annotation))}

    assert on_ranks(text_keys)[0] - TEXT_KEYS <= {"mode"}  # one of three words
