"""Hold what the user knows of the arms' step times: given shares, or the results of `dirgeo qualify`."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import DirgeoError, explaining
from ..geometry.edit import Edit

EVERY_ARM = ""


@dataclass
class Overheads:
    """Each extra step time is a share of the baseline's."""

    by_arm: dict[str, float] = field(default_factory=dict)
    """The key `EVERY_ARM` holds the default, for the arms that are not listed."""
    by_site: dict[str, float] = field(default_factory=dict)
    device: str = ""
    flops_per_second: float | None = None
    """The speed of one such device, by Megatron's count of FLOPs."""
    is_stored: bool = False
    """True if the overheads come from an A/B's folder. They may then list arms that are not compared."""

    @classmethod
    def parse(cls, given: Sequence[str]) -> "Overheads":
        """Read the values of --overhead: `1.2%`, `ARM=1.2%`, or the JSON that `dirgeo qualify` wrote."""
        known = cls()
        remedy = "Pass a percentage such as 1.2% or value-full=1.2%, or the JSON file of `dirgeo qualify`."
        for text in given:
            with explaining(f"Cannot use --overhead {text}", remedy):
                if text.endswith("%"):
                    arm, _, number = text[:-1].rpartition("=")
                    known.by_arm[arm] = float(number) / 100
                else:
                    stored = json.loads(Path(text).read_bytes())
                    known.by_site = {site: float(x) for site, x in stored["overhead"].items()}
                    known.device = stored["device"]
                    known.flops_per_second = float(stored.get("flops_per_second") or 0) or None
            if not all(-1 < x < math.inf for x in (*known.by_arm.values(), *known.by_site.values())):
                raise DirgeoError(f"--overhead {text} must be a number above -100%.")
        return known

    def as_fallback_of(self, given: "Overheads") -> "Overheads":
        return given if given.by_arm or given.by_site else replace(self, is_stored=True)

    def check_names(self, names: Sequence[str]) -> None:
        if not self.is_stored and (unknown := sorted(self.by_arm.keys() - {EVERY_ARM, *names})):
            raise DirgeoError(
                f"--overhead refers to {unknown[0]}, which is not an arm. Choose from: {', '.join(names)}."
            )

    def of_edit(self, edit: Edit) -> float | None:
        """Return an edit's overhead as `dirgeo qualify` measured it: each site alone, in its default form."""
        if edit.is_none:
            return 0
        is_timed = edit == Edit(edit.sites) and self.by_site.keys() >= {*edit.sites}
        return sum(self.by_site[site] for site in edit.sites) if is_timed else None
