"""The other tests rely on the server's conditional puts, and on the proxy's counts and faults."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from obstore.exceptions import AlreadyExistsError, GenericError


def creates(store, name, data):
    try:
        store.put(name, data, mode="create")
    except AlreadyExistsError:
        return False
    return True


def test_one_of_many_conditional_puts_wins_unless_conditions_are_ignored(proxy):
    store = proxy.store("proxy-conditions")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: creates(store, "a", bytes([number])), range(8)))
    assert sum(won) == 1
    assert store.get("a").bytes() == bytes([won.index(True)])
    proxy.set(ignore_conditions=True)
    assert creates(store, "a", b"later")
    assert store.get("a").bytes() == b"later"


def test_requests_and_bytes_are_counted(proxy):
    store, data = proxy.store("proxy-counts"), os.urandom(3_000_000)
    store.put("a", data)
    assert store.get_range("a", start=5, length=2_000_000) == data[5:2_000_005]
    counts = proxy.counts(reset=True)
    assert counts["methods"] == {"PUT": 1, "GET": 1}
    assert (counts["uploaded"], counts["downloaded"]) == (3_000_000, 2_000_000)
    assert proxy.counts()["requests"] == 0


@pytest.mark.parametrize("fault", ["unavailable", "reset", "lost_reply", "short"])
def test_a_passing_fault_costs_a_second_request(s3, proxy, fault):
    data = os.urandom(100_000)
    s3.store("proxy-faults").put(fault, data)
    proxy.set(**{fault: 1}, max_faults=1)
    assert proxy.store("proxy-faults").get(fault).bytes() == data
    assert proxy.counts()["requests"] == 2


def test_faults_meet_only_matching_requests(proxy):
    proxy.set(expired=1, match="^GET ")
    store = proxy.store("proxy-match")
    store.put("a", b"bytes")
    with pytest.raises(GenericError, match="ExpiredToken"):
        store.get("a")
