"""Read a checkpoint's run_config.yaml."""

from pathlib import Path
from typing import Any

import yaml

from ..errors import DirgeoError

RUN_CONFIG = "run_config.yaml"


def read_run_config(folder: Path) -> dict[str, Any] | None:
    """The settings of the run that saved an iteration folder; None if the folder has no run_config.yaml."""
    path = folder / RUN_CONFIG
    if not path.exists():
        return None
    try:
        config = yaml.load(path.read_bytes(), Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError:
        config = None
    # Keys are written in sorted order, so a file that was cut short lacks the last section.
    if not (isinstance(config, dict) and "model" in config) or (
        is_megatrons_own(config) and "validation" not in config
    ):
        raise DirgeoError(f"{path} is damaged. Restore it, or delete it to rely on the saved arguments.")
    return config


def is_megatrons_own(config: dict[str, Any]) -> bool:
    return str(config.get("_target_")).startswith("megatron.training.")


def stored_metadata(run_config: dict[str, Any] | None, key: str) -> Any:
    return ((run_config or {}).get("model", {}).get("extra_checkpoint_metadata") or {}).get(key)
