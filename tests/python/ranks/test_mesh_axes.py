"""Meshes as the frameworks build them. One process plays each rank in turn, on a fake backend."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support import ids
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import latentd


@pytest.fixture
def slices(numbers, monkeypatch):
    """Gives each rank's slice as (index, count), from the rows that its loader serves."""
    monkeypatch.setattr("latentd._mesh.members", lambda mesh: [])  # There is nobody to meet.
    whole = ids(numbers.rows(24))[0]

    def on(world, build, **options):
        found = []
        for rank in range(world):
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
            with contextlib.ExitStack() as stack:
                stack.callback(dist.destroy_process_group)
                loader = numbers.rows(global_batch_size=24, mesh=build(), **options)
                rows = next(iter(stack.enter_context(loader)))["id"].tolist()
            start = whole.index(rows[0])
            assert rows == whole[start : start + len(rows)]
            found.append((start // len(rows), 24 // len(rows)))
        return found

    return on


def expected(world, count, sharing):
    """There are `count` slices, and `sharing` neighbours get each."""
    return [(rank // sharing % count, count) for rank in range(world)]


def named(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def test_lightning(slices):
    from lightning.fabric.strategies.model_parallel import _setup_device_mesh

    assert slices(6, lambda: _setup_device_mesh(3, 2, 6, torch.device("cpu"))) == expected(6, 3, 2)


@pytest.mark.parametrize(
    ("sizes", "axes", "count", "sharing"),
    [
        ({"dp_replicate": 2, "dp_shard": 2, "tp": 2}, None, 4, 2),
        ({"dp_shard": 2, "cp": 2, "tp": 2}, None, 2, 4),
        ({"dp_shard": 2, "cp": 2, "tp": 2}, "dp_cp", 2, 4),
        ({"dp_replicate": 2, "dp_shard": 2, "cp": 2}, ("dp_replicate", "dp_shard_cp"), 4, 2),
        ({"cp": 8}, "dp_shard_cp", 1, 8),
    ],
)
@pytest.mark.filterwarnings("ignore:Slicing a flattened dim")
def test_accelerate(slices, sizes, axes, count, sharing):
    from accelerate import ParallelismConfig

    def build():
        config = ParallelismConfig(**{f"{axis}_size": size for axis, size in sizes.items()})
        mesh = config.build_device_mesh("cpu")
        return mesh if axes is None else mesh[axes]

    assert slices(8, build, mesh_axes={"cp": "replica"}) == expected(8, count, sharing)


def test_models_that_cut_their_own_sequences_get_whole_ones(slices, numbers):
    from diffusers import ContextParallelConfig

    config = ContextParallelConfig(ring_degree=2)
    axes = dict(zip(config.mesh_dim_names, config.mesh_shape, strict=True))

    def build(**axes):
        mesh = named(dp_shard=2, **axes)
        with numbers.packs(10, by="id", mesh=mesh) as loader:
            assert len(next(iter(loader))["id"]) == 10
        return mesh

    for sizes in (axes, {"ulysses": 2}, {"sp": 2}):
        assert slices(4, lambda sizes=sizes: build(**sizes)) == expected(4, 2, 2)


@pytest.mark.parametrize(("fsdp", "tp"), [(2, 2), (4, 1), (1, 4)])
def test_the_mesh_of_transformers_for_experts(slices, fsdp, tp):
    def build():
        named(pp=1, dp_replicate=1, fsdp=fsdp, tp=tp)
        return named(pp=1, dp_replicate=1, efsdp=2, ep=2)

    assert slices(4, build) == expected(4, fsdp, tp)


def titan(version, view, pp, replicate, shard, cp, tp, ep):
    """The meshes that these versions of torchtitan lay over one world."""
    batch, rest = replicate * shard, shard * cp * tp // ep
    views = {
        "0.2": {
            "loading": {"pp": pp, "batch": batch, "cp": cp, "tp": tp},
            "dense": {"pp": pp, "dp_replicate": replicate, "fsdp": shard * cp, "tp": tp},
            "sparse": {"pp": pp, "dp_replicate": replicate, "efsdp": rest, "ep": ep, "etp": 1},
        },
        "0.4": {
            "loading": {"pp": pp, "dp": batch, "cp": cp, "tp": tp},
            "dense": {"pp": pp, "dp_replicate": replicate, "dp_shard": shard, "cp": cp, "tp": tp},
            "sparse": {"pp": pp, "dp_replicate": replicate, "edp_shard": rest, "ep": ep},
        },
    }[version]
    meshes = {"world": (world := named(world=pp * batch * cp * tp))}
    for name, sizes in views.items():
        idle = {"batch", "efsdp", "edp_shard"} if ep == 1 else {"batch"}
        fake = {axis: "fake" for axis in sizes if axis in idle or sizes[axis] == 1}
        meshes[name] = world._unflatten(0, tuple(sizes.values()), tuple(sizes), fake)
    return meshes[view]


@pytest.mark.parametrize("version", ["0.2", "0.4"])
@pytest.mark.parametrize(
    "degrees", [(1, 2, 2, 2, 1, 2), (2, 1, 1, 2, 2, 4), (1, 1, 3, 2, 1, 3), (1, 1, 4, 1, 1, 1)]
)
def test_each_mesh_of_torchtitan_gives_the_slices_of_its_own_loader(slices, version, degrees):
    pp, replicate, shard, cp, tp, _ = degrees
    world = pp * replicate * shard * cp * tp
    for view in ("loading", "dense", "sparse", "world"):
        found = slices(world, lambda view=view: titan(version, view, *degrees))
        assert found == expected(world, replicate * shard, cp * tp), view


@pytest.mark.parametrize("options", [{"dtensor": True}, {"replicas": "broadcast"}])
def test_an_axis_of_both_data_ranks_and_replicas_has_no_placement(slices, options):
    with pytest.raises(latentd.InvalidError, match=r"along the mesh axes \['fsdp'\] get the same"):
        slices(4, lambda: titan("0.2", "dense", 1, 1, 2, 2, 1, 1), **options)


def test_other_meshes_do_not_change_what_a_name_means(slices):
    def build():
        titan("0.2", "dense", 1, 1, 2, 2, 1, 1)
        return named(fsdp=2, ep=2)

    assert slices(4, build) == expected(4, 4, 1)
    assert slices(4, lambda: named(world=4)._unflatten(0, (2, 2), ("dp", "fsdp"))) == expected(
        4, 4, 1
    )


def test_an_axis_of_one_rank_needs_no_role(slices):
    assert slices(2, lambda: named(expert=1, dp=2)) == expected(2, 2, 1)
    assert slices(1, lambda: init_device_mesh("cpu", (1,))) == [(0, 1)]
    with pytest.raises(latentd.InvalidError, match="mesh_axes gives 'exprt' the role"):
        slices(2, lambda: named(expert=1, dp=2), mesh_axes={"exprt": "data"})
