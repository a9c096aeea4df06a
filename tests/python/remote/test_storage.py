"""Objects under a location: what every store does alike, and each fault of a network."""

import json
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from s3 import KEYS
from support import python

import latentd
from latentd._remote.storage import Storage, normalize

DATA = os.urandom(300_000)


@pytest.fixture(params=["folder", "s3"])
def storage(request, tmp_path):
    if request.param == "folder":
        return Storage(tmp_path / "location")
    s3 = request.getfixturevalue("s3")
    return Storage(s3.url(tmp_path.name), s3.options)


@pytest.fixture
def distant(proxy, tmp_path):
    storage = Storage(proxy.url(tmp_path.name), proxy.options, timeout=20)
    storage.put("data/a", DATA)
    proxy.counts(reset=True)
    return storage


def test_objects_are_written_read_listed_and_deleted(storage):
    assert (storage.children(), storage.list(), storage.stat("data/a")) == ([], [], None)
    for name in ["data/b", "data/a", "data/c", "top"]:
        storage.put(name, DATA + name.encode())
    assert storage.get("data/a") == DATA + b"data/a"
    assert storage.get("data/a", 7, 1000) == DATA[7:1007]
    assert storage.get("data/b", len(DATA)) == b"data/b"
    assert [bytes(data[-1:]) for data in storage.get_many(["data/c", "top"] * 20)] == [
        b"c",
        b"p",
    ] * 20
    assert storage.stat("top").size == len(DATA) + 3
    assert set(storage.children()) - {"tmp/"} == {"data/", "top"}
    assert [entry.name for entry in storage.list("data")] == ["data/a", "data/b", "data/c"]
    assert [entry.name for entry in storage.list("data", after="data/a", limit=1)] == ["data/b"]
    with pytest.raises(latentd.DamagedError, match="cut short"):
        storage.get("top", len(DATA), 100)
    with pytest.raises(latentd.DamagedError, match="cut short"):
        storage.get("top", 2 * len(DATA), 100)
    with pytest.raises(latentd.DamagedError, match="at most 1000"):
        storage.get("top", limit=1000)
    storage.delete("top")
    storage.delete("top")
    with pytest.raises(latentd.NotFoundError, match="/top"):
        storage.get("top")


def test_one_of_many_creators_wins(storage):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: storage.create("manifests/1", bytes([n])), range(8)))
    assert sum(won) == 1
    assert storage.get("manifests/1") == bytes([won.index(True)])
    assert [entry.name for entry in storage.list()] == ["manifests/1"]


def test_a_large_object_goes_up_in_pieces_of_which_one_may_fail(distant, proxy):
    data = memoryview(bytearray(DATA * 60))
    proxy.set(unavailable=1, max_faults=1, match="^PUT .*partNumber=2")
    distant.put("data/large", data)
    assert proxy.counts()["methods"] == {"POST": 2, "PUT": 3}
    assert distant.get("data/large") == data


@pytest.mark.parametrize("name", ["../a", "/etc/passwd", "data/../../a", "", "a//b", "a\n"])
def test_no_name_leaves_the_location(tmp_path, name):
    with pytest.raises(latentd.InvalidError):
        Storage(tmp_path).get(name)


def test_a_pipe_in_place_of_an_object_is_damage(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(latentd.DamagedError, match="not a plain file"):
        Storage(tmp_path).get("a")


def test_locations_have_one_spelling_and_no_credentials():
    assert normalize("S3://bucket/a/") == "s3://bucket/a"
    assert normalize("file:///a/b/../c") == "/a/c"
    for bad in [
        "s3://me:hunter2@bucket/a",
        "az://c/a?sig=hunter2",
        "s3://",
        "ftp://a",
        "gs://b/..",
    ]:
        with pytest.raises(latentd.InvalidError) as caught:
            normalize(bad)
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("fault", ["unavailable", "expired", "reset", "lost_reply", "short"])
def test_passing_faults_are_retried(distant, proxy, fault):
    proxy.set(**{fault: 1}, max_faults=3)
    assert distant.get("data/a", 10, 200_000) == DATA[10:200_010]
    assert proxy.counts()["faults"] == 3


@pytest.mark.parametrize("fault", ["unavailable", "expired", "reset", "lost_reply"])
def test_a_creator_knows_that_it_won_in_spite_of_a_fault(distant, proxy, fault):
    proxy.set(**{fault: 1}, max_faults=1, match="^PUT .*manifests")
    assert distant.create("manifests/1", b"ours")
    proxy.set(max_faults=2)
    assert not distant.create("manifests/1", b"theirs")
    assert proxy.counts()["faults"] == 2


@pytest.mark.parametrize("fault", ["unavailable", "short", "stall"])
def test_many_objects_are_read_in_spite_of_faults(distant, proxy, fault):
    proxy.set(**{fault: 0.3}, max_faults=3, stall_seconds=1000)
    distant.timeout = 1000
    assert list(distant.get_many(["data/a"] * 30)) == [DATA] * 30
    assert proxy.counts()["faults"] == 3
    with pytest.raises(latentd.NotFoundError, match="data/b"):
        list(distant.get_many(["data/a", "data/b"]))


def test_a_stalled_read_is_sent_again(distant, proxy):
    distant.get("data/a")
    proxy.set(stall=1, stall_seconds=1000, max_faults=1)
    distant.timeout = 1000
    assert distant.get("data/a") == DATA
    assert proxy.counts()["faults"] == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("unavailable", "SlowDown"), ("expired", "ExpiredToken"), ("stall", "does not answer")],
)
def test_a_lasting_fault_names_the_object_and_the_cause(distant, proxy, fault, cause):
    proxy.set(**{fault: 1})
    distant.timeout = 0.6
    with pytest.raises(latentd.StorageError, match=f"{distant.location}/data/a .*{cause}"):
        distant.get("data/a")
    proxy.set(**{fault: 0})
    distant.timeout = 20
    assert distant.get("data/a") == DATA


def test_mistakes_are_not_retried_and_show_no_secret(proxy):
    wrong = proxy.options | {"secret_access_key": "not-the-secret"}
    reader = Storage(proxy.url("a"), proxy.options_of("reader"))
    for kind, text, act in [
        (latentd.StorageError, "no bucket 'typo'", Storage("s3://typo/a", proxy.options).children),
        (latentd.AccessError, "403", Storage(proxy.url("a"), proxy.options_of("stranger")).list),
        (latentd.AccessError, "Signature", lambda: Storage(proxy.url("a"), wrong).get("b")),
        (latentd.AccessError, "cannot write", lambda: reader.put("b", b"")),
    ]:
        proxy.counts(reset=True)
        with pytest.raises(kind, match=text) as caught:
            act()
        assert proxy.counts()["requests"] == 1
        shown = "".join(traceback.format_exception(caught.value))
        assert not [word for keys in KEYS.values() for word in keys[:2] if word in shown]


def test_a_store_that_ignores_conditions_is_refused_before_it_overwrites(distant, proxy):
    proxy.set(ignore_conditions=True)
    with pytest.raises(latentd.StorageError, match="ignores conditional puts"):
        distant.create("data/a", b"other")
    assert distant.get("data/a") == DATA


def test_bad_options_are_named(s3):
    with pytest.raises(latentd.InvalidError, match="colour"):
        Storage(s3.url("a"), s3.options | {"colour": "red"})
    with pytest.raises(latentd.InvalidError, match="strings, numbers and booleans"):
        Storage(s3.url("a"), s3.options | {"credential_provider": print})


def test_missing_credentials_are_reported(s3, no_aws):
    with pytest.raises(latentd.AccessError, match="found no credentials"):
        Storage(s3.url("a"), {"endpoint": s3.endpoint}).get("b")


def test_the_environment_and_s3fs_names_work(s3, no_aws, monkeypatch):
    key, secret, _ = KEYS["owner"]
    Storage(s3.url("named"), {"key": key, "secret": secret, "endpoint_url": s3.endpoint}).put(
        "a", b"1"
    )
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint)
    assert Storage(s3.url("named")).get("a") == b"1"
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-other-keys")
    assert Storage(s3.url("named"), s3.options).get("a") == b"1"


def test_profiles_work_and_are_read_again_when_refused(s3, no_aws, tmp_path, monkeypatch):
    pytest.importorskip("botocore")

    def log_in(user):
        key, secret, _ = KEYS[user]
        (tmp_path / "credentials").write_text(
            f"[lab]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"
        )

    (tmp_path / "config").write_text(f"[profile lab]\nendpoint_url = {s3.endpoint}\n")
    log_in("owner")
    Storage(s3.url("profile"), {"profile": "lab"}).put("a", b"1")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    log_in("stranger")
    storage = Storage(s3.url("profile"))
    with pytest.raises(latentd.AccessError):
        storage.get("a")
    storage._store._allowed.add("read")
    log_in("reader")
    assert storage.get("a") == b"1"
    with pytest.raises(latentd.InvalidError, match="nobody"):
        Storage(s3.url("profile"), {"profile": "nobody"})


@contextmanager
def serving(answer):
    """A stand-in for a store, from a function of the request to a status, headers and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self)
            self.send_response(status)
            usual = {"ETag": '"1"', "Last-Modified": self.date_time_string()}
            for header in (usual | headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_HEAD = do_PUT = do_DELETE = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_bucket_in_another_region_is_found(s3):
    def answer(request):
        right = "/eu-north-1/" in request.headers.get("Authorization", "")
        return 200 if right else 301, {"x-amz-bucket-region": "eu-north-1"}, b"1" * right

    with serving(answer) as endpoint:
        assert Storage("s3://bucket/a", s3.options | {"endpoint": endpoint}).get("b") == b"1"


@pytest.mark.parametrize(
    ("scheme", "condition", "taken", "no_bucket"),
    [
        ("gs", ("x-goog-if-generation-match", "0"), 412, b"NoSuchBucket"),
        ("az", ("If-None-Match", "*"), 409, b"ContainerNotFound"),
    ],
)
def test_the_other_clouds_get_their_conditions(scheme, condition, taken, no_bucket):
    made = set()

    def answer(request):
        if not request.path.startswith("/bucket/"):
            return 404, {}, b"<Error><Code>%s</Code></Error>" % no_bucket
        if request.command != "PUT":
            return (200, {}, b"1") if request.path in made else (404, {}, b"")
        if request.path in made and request.headers[condition[0]] == condition[1]:
            return taken, {}, b""
        made.add(request.path)
        return 200, {}, b""

    with serving(answer) as endpoint:
        account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
        account |= {"gcs_base_url": endpoint, "disable_oauth": True}
        options = {
            "gs": {"service_account_key": json.dumps(account), "allow_http": True},
            "az": {"account_name": "lab", "account_key": "c2VjcmV0", "endpoint": endpoint},
        }[scheme]
        storage = Storage(f"{scheme}://bucket/a", options, timeout=5)
        assert [storage.create("b", data) for data in (b"1", b"2")] == [True, False]
        assert storage.get("b") == b"1"
        with pytest.raises(latentd.NotFoundError):
            storage.get("c")
        with pytest.raises(latentd.StorageError, match="no bucket 'typo'"):
            Storage(f"{scheme}://typo/a", options, timeout=5).get("b")


def test_a_missing_extra_is_named(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(latentd.UsageError, match=r"latentd\[remote\]"):
        Storage(s3.url("a"), s3.options)


def test_a_fork_reaches_the_bucket_too(s3):
    code = """
import multiprocessing, sys, latentd
from latentd._remote.storage import Storage
storage = Storage(sys.argv[1])
storage.put("a", b"1")

def use(name):
    storage.put("b", memoryview(b"2"))
    return bytes(Storage(sys.argv[1]).get(name)), storage.create("a", b"3"), storage.list()[1].name

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(use, "a"), bytes(storage.get("b")))
    try:
        pool.apply(use, "c")
    except latentd.NotFoundError:
        print("missing")
"""
    output = python(code, s3.url("fork"), env=os.environ | s3.environment).stdout
    assert output == "(b'1', False, 'b') b'2'\nmissing\n"
