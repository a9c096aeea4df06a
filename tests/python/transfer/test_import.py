"""What every format must do: bear clutter, name a bad file, and go on from where it stopped."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import caches
import numpy as np
import pytest
from caches import PARTS, values
from support import PROGRAMS, latentctl, python, run, same_bits, wait_until

import latentd
from latentd._transfer import importing


@dataclass
class Made:
    folder: Path
    files: list
    field: str
    each: int

    def assert_is(self, dataset, parts=PARTS):
        ours = [dataset.read(key, "numpy")[self.field].reshape(4, 6) for key in dataset]
        assert same_bits(ours, [values(number) for number in range(parts * self.each)])


def make(tmp_path, kind):
    write, field = caches.FORMATS[kind]
    (folder := tmp_path / "source").mkdir()
    several = kind.startswith(("llamascopium", "huggingface", "saev", "webdataset"))
    return Made(folder, write(folder), field, caches.EACH if several else 1)


@pytest.fixture(params=caches.FORMATS)
def made(request, tmp_path):
    return make(tmp_path, request.param)


@pytest.fixture
def loaded(monkeypatch):
    """The keys whose tensors have been read."""
    keys, store = [], importing._store

    def counting(writer, piece, given):
        keys.extend(given)
        store(writer, piece, given)

    monkeypatch.setattr(importing, "_store", counting)
    return keys


def test_clutter_changes_nothing(cache, made, tmp_path):
    clean = cache.import_(made.folder, "clean")
    made.assert_is(clean)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for number, path in enumerate(sorted(p for p in made.folder.rglob("*") if p.is_file())):
        if path.suffix == ".json":
            text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
            path.write_text(text, "utf-8-sig", newline="\r\n")
        # Names that an index lists, or that make a key, keep their zeros.
        stem = path.stem if path.suffix in (".arrow", ".bin") or "_wan" in path.stem else None
        stem = stem or re.sub(r"\b0+(?=\d)", "", path.stem)
        path = path.rename(path.with_name(stem + path.suffix.upper()))
        (path.parent / f"._{path.name}").write_bytes(b"\0\5\26\7")
        (path.parent / f"{path.name}.tmp").write_bytes(b"half")
        if number % 2:
            path.symlink_to(path.rename(elsewhere / str(number)))
    for folder in {made.folder, made.files[0].parent}:
        for name in ("README.md", "notes.json", ".DS_Store", ".git/1.npy", "__MACOSX/chunk-1.pt"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("stray")
        (folder / "again").symlink_to(folder)
        (folder / "broken").symlink_to("nowhere")
        (folder / "empty").mkdir()
        os.mkfifo(folder / "pipe.npy")
    (tmp_path / "link").symlink_to(made.folder)
    with pytest.warns(latentd.DataWarning) as caught:
        assert cache.import_(tmp_path / "link", "cluttered").digest == clean.digest
    names = [name for _, _, names in os.walk(made.folder) for name in names]
    strays = [name for name in names if name.endswith((".tmp", "notes.json", "broken"))]
    [told] = [str(w.message) for w in caught if w.category is latentd.DataWarning]
    assert told.startswith(f"left out files that belong to no sample, {len(strays)} in all")


def test_a_truncated_file_is_named_and_the_rest_follows_once_it_is_mended(cache, made, loaded):
    bad = made.files[7]
    whole = bad.read_bytes()
    # A plain tar ends in padding, of which one block is enough.
    used = len(whole.rstrip(b"\0")) if bad.suffix == ".tar" else len(whole)
    for length in (0, 3, used // 3, used - 1):
        bad.write_bytes(whole[:length])
        with pytest.raises(
            latentd.InvalidError, match=r"truncated.* is kept, as version"
        ) as caught:
            cache.import_(made.folder, "x")
        assert str(bad) in str(caught.value)
        kept = cache.dataset("x")
        made.assert_is(kept.select(kept.keys()[: 7 * made.each]), 7)
    bad.write_bytes(whole)
    loaded.clear()
    made.assert_is(dataset := cache.import_(made.folder, "x"))
    assert loaded == dataset.keys()[7 * made.each :]
    loaded.clear()
    assert cache.import_(made.folder, "x").version == dataset.version
    # What came whole from the cut file is not stored twice, and so keeps the stamp of that.
    assert set(loaded) <= set(dataset.keys()[7 * made.each : 8 * made.each])


@pytest.mark.parametrize("kind", ["webdataset", "huggingface"])
def test_a_stream_that_is_cut_between_its_records_is_truncated(cache, tmp_path, kind):
    made = make(tmp_path, kind)
    whole = made.files[0].read_bytes()
    ends = (
        range(0, len(whole.rstrip(b"\0")), 512) if kind == "webdataset" else range(0, len(whole), 8)
    )
    for end in ends:
        made.files[0].write_bytes(whole[:end])
        with pytest.raises(latentd.InvalidError, match=f"{made.files[0].name}.*truncated"):
            cache.import_(made.folder, "x")


def test_a_changed_file_is_read_again_even_with_its_old_size_and_time(cache, made, loaded):
    first = cache.import_(made.folder, "x")
    path, before = made.files[3], made.files[3].stat()
    old, new = values(3 * made.each), values(99)
    if path.suffix in (".gz", ".npz"):
        path.write_bytes(path.read_bytes())
        new = old
    else:
        path.write_bytes(path.read_bytes().replace(old.tobytes(), new.tobytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    loaded.clear()
    dataset = cache.import_(made.folder, "x")
    assert loaded == first.keys()[3 * made.each : 4 * made.each]
    assert same_bits(dataset.read(loaded[0], "numpy")[made.field].reshape(4, 6), new)
    assert (dataset.version == first.version) == (new is old)


def test_a_dataset_follows_the_files_that_are_taken_away(cache, tmp_path):
    made = make(tmp_path, "llamascopium")
    first = cache.import_(made.folder, "x")
    for path in made.folder.glob("*/*00000002.*"):
        path.unlink()
    with pytest.warns(latentd.DataWarning, match="no longer has 2 keys"):
        assert cache.import_(made.folder, "x").digest == cache.import_(made.folder, "y").digest
    made.assert_is(cache.dataset("x", first.version))


def test_a_file_that_changes_while_it_is_read_is_named(cache, tmp_path, monkeypatch):
    made, store = make(tmp_path, "npy"), importing._store

    def changing(writer, piece, keys):
        store(writer, piece, keys)
        if keys == [4]:
            np.save(made.files[4], values(4, rows=5))

    monkeypatch.setattr(importing, "_store", changing)
    with pytest.raises(latentd.InvalidError, match=r"0004\.npy.*changed while"):
        cache.import_(made.folder, "x")


def test_another_source_is_never_mixed_in(cache, numbers, tmp_path):
    made = make(tmp_path, "npy")
    digest = cache.import_(made.folder, "x").digest
    (other := tmp_path / "other").mkdir()
    np.save(other / "77.npy", values(77))
    for name in ("x", numbers.name):
        with pytest.raises(latentd.ConflictError, match="imported_from"):
            cache.import_(other, name)
    assert [cache.dataset(name).digest for name in ("x", numbers.name)] == [digest, numbers.digest]


def test_an_import_that_stores_nothing_leaves_the_name_free(cache, tmp_path):
    (tmp_path / "bad.npy").write_bytes(b"no")
    with pytest.raises(latentd.InvalidError, match=r"bad\.npy"):
        cache.import_(tmp_path / "bad.npy", "x")
    np.save(tmp_path / "good.npy", values(0))
    assert cache.import_(tmp_path / "good.npy", "x").keys() == ["good"]


KILLED = """
import os, sys, time, latentd
from latentd._transfer import importing
store, count = importing._store, 0
def stalling(*arguments):
    global count
    store(*arguments)
    if (count := count + 1) == 5:
        print(flush=True)
        time.sleep(300)
importing._store = stalling
latentd.connect(sys.argv[1]).import_(sys.argv[2], "x")
"""


@pytest.mark.parametrize("kind", ["llamascopium", "export"])
def test_a_killed_import_goes_on_without_reading_again(daemon, cache, tmp_path, loaded, kind):
    (folder := tmp_path / "source").mkdir()
    rows = np.random.default_rng(0).integers(0, 255, (32, 1024, 1024), np.uint8)
    if kind == "export":
        with cache.writer("original") as writer:
            writer.add_batch({"source": rows})
        cache.export("original", folder)
    else:
        from safetensors.numpy import save_file

        chunk = {"activation": rows, "tokens": np.zeros((32, 1024), np.int8)}
        save_file(chunk, folder / "chunk-0.safetensors")
    command = [sys.executable, "-c", KILLED, daemon.socket, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: cache.show("x")["writers"] == 0)
    stored = cache.show("x")["uncommitted"]
    assert 0 < stored < 32
    dataset = cache.import_(folder, "x")
    assert loaded == list(range(stored, 32))
    assert same_bits([dataset.read(key, "numpy")["source"] for key in dataset], rows)


MEMORY = """
import re, sys, latentd
from pathlib import Path
cache = latentd.connect(sys.argv[1])
for folder in sys.argv[2:]:
    cache.import_(folder, Path(folder).name)
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.parametrize("daemon", ["64M"], indirect=True)
def test_memory_does_not_grow_with_a_file(daemon, tmp_path):
    member = caches.npy(np.zeros(1 << 20, np.uint8))
    for count in (24, 96):
        caches.write_tar(tmp_path / f"{count}.tar", [(f"{i}.npy", member) for i in range(count)])
    output = python(MEMORY, daemon.socket, tmp_path / "24.tar", tmp_path / "96.tar").stdout
    small, large = map(int, output.split())
    assert large - small < 24 << 10


def test_libraries_are_loaded_only_when_a_file_needs_them(daemon, tmp_path):
    made = make(tmp_path, "huggingface")
    code = """
import sys, latentd._transfer
assert not {"torch", "pyarrow", "safetensors", "xxhash"} & sys.modules.keys()
sys.modules["pyarrow"] = None
latentd.connect(sys.argv[1]).import_(sys.argv[2], "x")
"""
    result = python(code, daemon.socket, made.folder, check=False)
    assert re.search(r"UsageError: .*pyarrow.*pip install 'latentd\[import\]'", result.stderr)


def test_the_commands(daemon, cache, tmp_path):
    made = make(tmp_path, "llamascopium")
    imported = daemon.report("import", made.folder, "x", "--keep-masked")
    made.assert_is(dataset := cache.dataset("x"))
    assert dataset.fingerprint["keep_masked"]
    assert (imported["digest"], imported["samples"]) == (dataset.digest, 22)
    result = daemon.ctl("export", "x", tmp_path / "out")
    assert dataset.digest in result.stdout
    assert "100%" in result.stderr

    (tmp_path / "\x1b[2J.npy").write_bytes(b"no")
    command = [PROGRAMS / "latentctl", "--socket", daemon.socket, "--json", "import"]
    result = run(*command, tmp_path / "\x1b[2J.npy", "y", check=False)
    assert result.returncode == 1
    assert "truncated" in json.loads(result.stdout)["error"]
    assert result.stderr.startswith("latentctl: cannot import")
    assert "\x1b" not in result.stderr
    assert latentctl("--socket", tmp_path / "none", "import", made.folder, "y").returncode == 3
