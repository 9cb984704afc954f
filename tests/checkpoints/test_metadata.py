"""Against folders that torch's own checkpoint writer made."""

import enum
import io
import pickle
from argparse import Namespace
from collections import defaultdict, deque

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_ext.checkpoints.metadata import check_shards, is_placeholder, read_index, saved_arguments
from megatron_ext.errors import DirgeoError
from tests.support.pickles import MakesFolder

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Backend(enum.Enum):
    FUSED = 1


def save(folder, **arguments):
    """Megatron wraps each object in a list, and gives it a key that names its shard."""
    common = io.BytesIO()
    torch.save([{"args": Namespace(**arguments)}], common)

    class Planner(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return value

    dcp.save(
        {"weight": torch.ones(64), "common_state/shard_0_1": common},
        checkpoint_id=folder,
        planner=Planner(),
        no_dist=True,
    )
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    return folder


def test_plain_values_are_read_and_everything_else_is_inert(tmp_path):
    plain = {
        "layers": 4,
        "window": (5, 0),
        "dtype": torch.bfloat16,
        "names": {"a"},
        "edit": {"sites": ["none"]},
    }
    others = {
        "backend": Backend.FUSED,
        "array": numpy.ones(3),
        "tensor": torch.ones(3),
        "function": print,
        "queue": deque([1]),
        "table": defaultdict(list, a=[1]),
        "hostile": MakesFolder(tmp_path / "ran"),
    }
    read = vars(saved_arguments(save(tmp_path / "iteration", **plain, **others)))
    assert {name: read[name] for name in plain} == plain
    assert [name for name in read if is_placeholder(read[name])] == list(others)
    assert not (tmp_path / "ran").exists()


def test_the_index_is_not_run(tmp_path):
    folder = save(tmp_path / "iteration")
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.planner_data = MakesFolder(tmp_path / "ran")
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    check_shards(folder)
    assert read_index(folder).state_dict_metadata["weight"].size == (64,)
    (folder / ".metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    with pytest.raises(DirgeoError, match="damaged"):
        read_index(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [".metadata", "metadata.json", "__0_0.distcp"])
def test_a_truncated_or_missing_file_is_named(tmp_path, name):
    check_shards(save(tmp_path))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1])
    with pytest.raises(DirgeoError, match=f"{name} is truncated"):
        check_shards(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(DirgeoError, match=f"{name} is missing"):
        check_shards(tmp_path)


def test_megatrons_other_formats(tmp_path):
    dcp.save({"weight": torch.ones(4)}, checkpoint_id=tmp_path / "fsdp", no_dist=True)
    check_shards(tmp_path / "fsdp")
    (rank := tmp_path / "torch/mp_rank_00").mkdir(parents=True)
    torch.save({"weight": torch.ones(4)}, path := rank / "model_optim_rng.pt")
    check_shards(tmp_path / "torch")
    assert saved_arguments(tmp_path / "fsdp") is saved_arguments(tmp_path / "torch") is None
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(DirgeoError, match=r"model_optim_rng\.pt is truncated"):
        check_shards(tmp_path / "torch")
