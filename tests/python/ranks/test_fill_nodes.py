"""Fills and loaders under torchrun, on three daemons: ranks 0 and 1 share the first."""

import contextlib
import re

import pytest
from support import JOBS, Daemon, flat, job_environment, job_results, torchrun

KEYS = list(range(60))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with contextlib.ExitStack() as stack:
        daemons = []
        for node in range(3):
            daemons.append(Daemon(folder / f"node{node}"))
            stack.callback(daemons[-1].stop)
        sockets = [daemons[node].socket for node in (0, 0, 1, 2)]
        torchrun(4, JOBS / "fill.py", folder, *sockets, env=job_environment(daemons[0]))
    return job_results(folder, 4)


def encoded(ranks, *names):
    return sorted(flat(rank[name]["encoded"] for rank in ranks for name in names))


def test_a_failure_reaches_every_rank_and_the_rerun_does_the_rest(ranks):
    for group, failed, rerun in ((ranks[:2], "node failed", "node"), (ranks, "failed", "all")):
        for rank in group:
            assert re.search(
                r"EncodeError: .*OSError\('unreadable'\) for keys 30, 31", rank[failed]["result"]
            )
            assert rank[rerun]["result"] == rank["alone"]["result"]
        assert len(encoded(group, failed)) >= 28
        assert encoded(group, failed, rerun) == KEYS
        assert sum(bool(rank[failed]["encoded"]) for rank in group) > 1


def test_the_others_take_over_from_a_rank_or_a_node_that_dies(ranks):
    assert encoded(ranks[:3], "node lost") == KEYS
    assert all(rank["node lost"]["result"] == rank["alone"]["result"] for rank in ranks[:3])
    # The daemon keeps the two samples that its dying rank had written.
    assert len(set(encoded(ranks[:1], "rank lost"))) == 58
    assert ranks[0]["rank lost"]["result"] == ranks[0]["alone"]["result"]


def test_nodes_fetch_what_another_has_and_encode_only_stale_keys(ranks):
    assert (encoded(ranks, "stamped"), encoded(ranks, "joined")) == ([7], [])
    for rank in ranks:
        assert rank["stamped"]["result"] == rank["alone"]["result"]
        assert rank["joined"]["result"] == ranks[0]["joined"]["result"]
        assert rank["joined"]["result"]["keys"] == KEYS[10:]


def test_an_encoded_fill_has_one_digest_on_any_ranks_and_nodes(ranks):
    assert len({rank[name]["digest"] for rank in ranks for name in ("int6", "int6 alone")}) == 1
    assert encoded(ranks, "int6") == KEYS
    assert encoded(ranks, "int6 spreads") == list(range(60, 70))
    assert len({rank["int6 spreads"]["digest"] for rank in ranks}) == 1
    for rank in ranks:
        assert rank["int6 spreads"]["field"]["encoding"] == "int6"
        assert 0 < rank["int6"]["field"]["unexplained_variance"] < 1e-3


def test_all_ranks_leave_out_the_same_keys(ranks):
    kept = [key for key in KEYS if key not in (8, 31)]
    for rank in ranks:
        for name in ("skips", "skips again", "skips at a location"):
            assert rank[name]["result"] == ranks[0]["skips"]["result"] | {"keys": kept}
        assert rank["skips"]["result"]["failed"] == [31]
        assert rank["skips in parts"]["result"]["failed"] == [31]
        assert rank["retries"]["result"]["keys"] == sorted([31, *kept])
        assert rank["retries"]["result"]["failed"] == []
    assert encoded(ranks, "skips", "skips again", "retries") == KEYS
    assert sorted(flat(rank["skips in parts"]["result"]["keys"] for rank in ranks[1:])) == kept


def test_partitions_hold_each_key_once(ranks):
    for name in ("parts", "split"):
        assert ranks[0][name]["result"] == ranks[1][name]["result"]
        assert sorted(flat(rank[name]["result"]["keys"] for rank in ranks[1:])) == KEYS
    assert encoded(ranks, "parts") == KEYS
    assert [len(rank["split"]["result"]["keys"]) for rank in ranks[1:]] == [27, 17, 16]
    assert ranks[2]["parts"]["result"]["keys"] == sorted(ranks[2]["parts"]["encoded"])


def test_ranks_that_differ_or_stay_away_are_named(ranks):
    assert "rank 1 did not call this fill within 0.5 s" in ranks[0]["absent"]["result"]
    for rank in ranks:
        assert re.search(
            "keys is '60 .* on ranks 0, 1, 2 but '59 .* on rank 3", rank["other keys"]["result"]
        )
        assert re.search(
            "fingerprint is .* on ranks 0, 1, 2 but .* on rank 3",
            rank["other fingerprint"]["result"],
        )
        assert "encoded on several nodes before" in rank["clash"]["result"]
        assert "max_tokens is 30 on ranks 0, 1, 3 but 31 on rank 2" in rank["budgets"]
        assert "bucket_sizes is '4' on ranks 0, 1, 3 but '8' on rank 2" in rank["sizes"]
        assert "kind is 'packs' on rank 0" in rank["kinds"]
        assert "cannot be DTensors" in rank["dtensor"]


def test_a_device_mesh_shares_packs_over_data_and_context_axes(ranks):
    keys = [[keys for keys, _ in rank["context"]] for rank in ranks]
    assert keys[0] == keys[1]
    assert keys[2] == keys[3]
    assert sorted(flat(keys[0] + keys[2])) == KEYS
    for (pack, first), (_, second) in zip(ranks[0]["context"], ranks[1]["context"], strict=True):
        assert sorted(first + second) == sorted(flat(range((key % 9 + 4) // 4 * 4) for key in pack))
    assert ranks[0]["stacked"][1] == flat(rank["stacked"][0] for rank in ranks)


@pytest.mark.parametrize(("kind", "global_valid"), [("samples", 8), ("packs", None)])
def test_partitions_of_samples_and_packs_keep_in_step(ranks, kind, global_valid):
    results = [rank[kind] for rank in ranks]
    for epoch in range(2):
        shares = [result["epochs"][epoch] for result in results]
        assert len({len(share) for share in shares}) == 1
        assert {count for _, count in flat(shares)} == {global_valid}
        keys = flat(keys for keys, _ in flat(shares))
        assert (
            len(set(keys))
            == len(keys)
            == sum(r["size"] for r in results[1:]) - results[0]["dropped"]
        )
    assert all(result["resumed"] == result["epochs"][0][1:] for result in results)
