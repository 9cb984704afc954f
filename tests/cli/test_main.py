import subprocess
import sys

from megatron_ext.cli.main import COMMANDS


def test_help_imports_nothing_heavy():
    code = (
        "import sys, megatron_ext.cli.main as m; m.build_parser().format_help();"
        "print(*{'torch', 'megatron', 'transformers', 'matplotlib'} & set(sys.modules), len(m.COMMANDS))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [str(len(COMMANDS))]
