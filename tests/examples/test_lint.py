from tests.examples.scripts import STAND_INS, require, run
from tests.support.ranks import ROOT


def test_shellcheck():
    require("shellcheck")
    scripts = [*ROOT.glob("examples/**/*.sh"), *ROOT.glob("scripts/*.sh"), *STAND_INS.iterdir()]
    result = run("shellcheck", "--external-sources", *scripts, cwd=ROOT)
    assert result.returncode == 0, result.stdout


def test_hadolint():
    require("hadolint")
    result = run("hadolint", ROOT / "Dockerfile")
    assert result.returncode == 0, result.stdout
