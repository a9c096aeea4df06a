"""Single requests to a folder or a bucket, and what their failures mean."""

from __future__ import annotations

import errno
import http.client
import os
import re
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from latentd._errors import (
    AccessError,
    DamagedError,
    Error,
    InvalidError,
    NotFoundError,
    StorageError,
    UsageError,
)
from latentd._remote import credentials

SCHEMES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
Data = bytes | bytearray | memoryview | Path
Body = Callable[[], memoryview]

# S3 and GCS take up to 10,000 pieces of at least 5 MiB, which allows objects of 156 GiB.
_UPLOAD_PIECE = 16 * 2**20


class Entry(NamedTuple):
    name: str
    size: int
    modified: float
    """Seconds since 1970, by the store's clock."""


class Transient(Exception):
    """A failure that another try may not have."""


def temporary_name() -> str:
    return f"tmp/{os.urandom(16).hex()}"


def _length(where: str, size: int, start: int, length: int | None, limit: int) -> int:
    """How much to read of an object of this size."""
    end = max(size, start) if length is None else start + length
    if end > size:
        raise DamagedError(f"{where} is cut short: it has {size} bytes, and should have {end}")
    if end - start > limit:
        raise DamagedError(f"{where} has {size} bytes, and should have at most {limit}")
    return end - start


class Folder:
    """A folder that other nodes may have mounted too."""

    _TRANSIENT = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN, errno.EMFILE)

    def __init__(self, path: str) -> None:
        self._root = Path(path)

    @contextmanager
    def open(self, name: str, start: int, length: int | None, limit: int) -> Iterator[Body]:
        path = self._root / name
        with self._explained("read", name):
            # Opening a pipe would wait for ever.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise DamagedError(f"{path} is not a plain file")
                os.set_blocking(descriptor, True)
                count = _length(str(path), status.st_size, start, length, limit)

                def body() -> memoryview:
                    data = os.pread(descriptor, count, start)
                    if len(data) < count:
                        raise Transient(f"{len(data)} of {count} bytes came")
                    return memoryview(data)

                yield body
            finally:
                os.close(descriptor)

    def put(self, name: str, data: Data) -> None:
        with self._staged(name, data) as staged:
            os.replace(staged, self._root / name)

    def create(self, name: str, data: bytes) -> bool:
        with self._staged(name, data) as staged:
            try:
                os.link(staged, self._root / name)
            except FileExistsError:
                # NFS may send a link again that has worked.
                return staged.stat().st_nlink == 2
            except OSError as error:
                if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                    raise
                raise StorageError(
                    f"the file system of {self._root} has no hard links, which keep writers from "
                    "overwriting each other; if it is a mounted bucket, give the bucket's URL"
                ) from None
        return True

    def stat(self, name: str) -> Entry | None:
        with self._explained("read", name), suppress(FileNotFoundError):
            status = (self._root / name).stat()
            return Entry(name, status.st_size, status.st_mtime)
        return None

    def delete(self, name: str) -> None:
        with self._explained("delete", name):
            (self._root / name).unlink(missing_ok=True)

    def children(self) -> list[str]:
        return [entry.name + "/" * entry.is_dir() for entry in self._scan("")]

    def _scan(self, folder: str) -> list[os.DirEntry[str]]:
        with self._explained("list", folder), suppress(FileNotFoundError):
            return list(os.scandir(self._root / folder))
        return []

    def _walk(self, folder: str) -> Iterator[str]:
        for entry in self._scan(folder):
            name = os.path.join(folder, entry.name)
            yield from self._walk(name) if entry.is_dir(follow_symlinks=False) else [name]

    def list(self, prefix: str, after: str | None, limit: int | None) -> list[Entry]:
        names = sorted(name for name in self._walk(prefix) if name > (after or ""))
        return [entry for name in names[:limit] if (entry := self.stat(name))]

    @contextmanager
    def _staged(self, name: str, data: Data) -> Iterator[Path]:
        """Gives a durable file with the data, and then makes its new name durable."""
        staged, folder = self._root / temporary_name(), (self._root / name).parent
        with self._explained("write", name):
            _make_folder(staged.parent)
            _make_folder(folder)
            try:
                if isinstance(data, Path):
                    shutil.copyfile(data, staged)
                else:
                    staged.write_bytes(data)
                _sync(staged)
                yield staged
                _sync(folder)
            finally:
                staged.unlink(missing_ok=True)

    @contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except OSError as error:
            if error.errno in self._TRANSIENT:
                raise Transient(error.strerror) from None
            kinds = {errno.ENOENT: NotFoundError, errno.EACCES: AccessError}
            kind = kinds.get(error.errno or 0, StorageError)
            raise kind(f"cannot {verb} {self._root / name}: {error.strerror}") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


class Bucket:
    """A prefix in an object store."""

    def __init__(self, location: str, options: Mapping[str, Any] | None, timeout: float) -> None:
        self._location, self._timeout = location, timeout
        self._scheme, _, rest = location.partition("://")
        self._bucket, _, self._prefix = rest.partition("/")
        self._options = credentials.checked(self._scheme, options)
        self._allowed: set[str] = set()
        self._lock = threading.Lock()
        self._connect()

    def _connect(self) -> None:
        try:
            import obstore.store
        except ImportError:
            raise UsageError(
                f"{self._location} needs obstore: pip install 'latentd[remote]'"
            ) from None
        make = getattr(obstore.store, SCHEMES[self._scheme])
        try:
            arguments = credentials.arguments(self._scheme, self._options)
            arguments["prefix"] = self._prefix or None
            arguments["client_options"].setdefault("timeout", f"{max(self._timeout, 120):.0f}s")
            self._store = make(self._bucket, retry_config={"max_retries": 0}, **arguments)
            # Only obstore can send one piece of an upload again.
            again = {
                "max_retries": 100,
                "retry_timeout": timedelta(seconds=min(self._timeout, 240)),
            }
            self._retrying = make(self._bucket, retry_config=again, **arguments)
        except Error:
            raise
        except Exception as error:
            raise InvalidError(
                f"cannot use {self._location} with these storage_options and this environment: "
                f"{self._cause(error)}"
            ) from None
        self._connected = time.monotonic()

    @contextmanager
    def open(self, name: str, start: int, length: int | None, limit: int) -> Iterator[Body]:
        span = {"offset": start} if length is None else (start, start + length)
        with self._explained("read", name):
            answer = self._store.get(name, options={"range": span} if start or length else {})
            count = _length(f"{self._location}/{name}", answer.meta["size"], start, length, limit)

            def body() -> memoryview:
                data = memoryview(answer.bytes())
                if len(data) != count:
                    raise Transient(f"{len(data)} of {count} bytes came")
                return data

            yield body

    def put(self, name: str, data: Data) -> None:
        with self._explained("write", name):
            self._retrying.put(name, data, chunk_size=_UPLOAD_PIECE)

    def create(self, name: str, data: bytes) -> bool:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        with self._explained("write", name):
            try:
                self._store.put(name, data, mode="create")
            except (AlreadyExistsError, PreconditionError) as error:
                # S3's word for a rival whose put is under way, and may yet fail.
                if "ConditionalRequestConflict" in str(error):
                    raise Transient(self._cause(error)) from None
                return False
        return True

    def stat(self, name: str) -> Entry | None:
        with suppress(NotFoundError), self._explained("read", name):
            return _entry(self._store.head(name))._replace(name=name)
        return None

    def delete(self, name: str) -> None:
        with suppress(NotFoundError), self._explained("delete", name):
            self._store.delete(name)

    def children(self) -> list[str]:
        with self._explained("list", ""):
            found = self._store.list_with_delimiter()
        names = [entry["path"] for entry in found["objects"] if entry["path"]]
        return names + [f"{folder}/" for folder in found["common_prefixes"]]

    def list(self, prefix: str, after: str | None, limit: int | None) -> list[Entry]:
        entries: list[Entry] = []
        with self._explained("list", prefix):
            for page in self._lister(limit or after).list(
                prefix or None, offset=after, chunk_size=min(limit or 1000, 1000)
            ):
                entries += map(_entry, page)
                if limit and len(entries) >= limit:
                    break
        return entries

    def _lister(self, is_short: object) -> Any:
        """A long listing has obstore repeat the page that failed, rather than start over."""
        return self._store if is_short or "list" not in self._allowed else self._retrying

    @contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (Error, Transient):
            raise
        except Exception as error:
            raise self._meaning(error, verb, f"{self._location}/{name}".rstrip("/")) from None
        self._allowed.add(verb)

    def _meaning(self, error: Exception, verb: str, where: str) -> Exception:
        text, cause = str(error), self._cause(error)
        found = re.search(r"status code: (\d{3})", text)
        status = int(found[1]) if found else 0
        failed = f"cannot {verb} {where}"
        if re.search("NoSuchBucket|ContainerNotFound", text) or (status == 404 and verb == "list"):
            return StorageError(
                f"{failed}: there is no bucket {self._bucket!r}; check its name and the endpoint"
            )
        if isinstance(error, FileNotFoundError):
            return NotFoundError(f"{failed}: there is no such object")
        if re.search("redirect without LOCATION|AuthorizationHeaderMalformed", text):
            if region := _region_of(text):
                self._options["region"] = region
                self._renew()
                return Transient(cause)
            return StorageError(f"{failed}: the bucket is in another region; set AWS_REGION")
        # Credentials that have worked and are refused have most likely run out.
        denied = status in (401, 403)
        if re.search("(?i)expired|TokenRefreshRequired", cause) or (
            denied and verb in self._allowed
        ):
            self._renew()
            return Transient(cause)
        if denied:
            return AccessError(f"{failed}: {cause}; check the credentials and the bucket's policy")
        asks_machine = re.search(
            "/latest/api/token|/latest/meta-data|computeMetadata|/metadata/identity", text
        )
        if asks_machine and not self._allowed and status < 429:
            return AccessError(
                f"{failed}: found no credentials; set them in the environment or in "
                'storage_options, or give {"skip_signature": True} for a public bucket'
            )
        if verb == "write" and (status == 501 or isinstance(error, NotImplementedError)):
            return StorageError(
                f"{failed}: the store lacks conditional puts (If-None-Match) or uploads in pieces "
                f"({cause}); upgrade it, or use another store"
            )
        if status == 416:
            return DamagedError(f"{where} is cut short")
        if 300 <= status < 500 and status not in (408, 409, 429) and "RequestTimeout" not in text:
            return StorageError(f"{failed}: {cause}")
        return Transient(cause)

    def _renew(self) -> None:
        """Reads the credentials again, once for all the requests that failed together.

        If there are none for now, the user may yet log in again before the timeout.
        """
        with self._lock, suppress(Error):
            if time.monotonic() > self._connected + 0.5:
                self._connected = time.monotonic()
                self._connect()

    def _cause(self, error: Exception) -> str:
        """A store's answer can quote the request, so only its code and message are kept."""
        text, _, details = str(error).partition("\n\nDebug source:")
        if status := re.search(r"status code: (\d{3}[\w ]*)", text):
            text = ": ".join([status[1], *re.findall(r"<(?:Code|Message)>([^<\n]*)", text)[:2]])
        elif reasons := re.findall(r'message: "([^"]*)"|\b(TimedOut|IncompleteBody)\b', details):
            text += f" ({''.join(reasons[-1])})"
        text = credentials.redacted(re.sub(r"\?\S+", "", text), self._options)
        return "".join(each if each.isprintable() else " " for each in text[:400])


def _entry(meta: Mapping[str, Any]) -> Entry:
    return Entry(meta["path"], meta["size"], meta["last_modified"].timestamp())


def _region_of(failure: str) -> str | None:
    """S3 names a bucket's region in a header of any answer, which obstore does not pass on."""
    if not (found := re.search(r"Error performing \w+ (http\S+)", failure)):
        return None
    url = urlsplit(found[1])
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    with (
        suppress(OSError, http.client.HTTPException),
        closing(kind(url.netloc, timeout=10)) as link,
    ):
        link.request("HEAD", url.path)
        region = link.getresponse().getheader("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[a-z0-9-]+", region) else None
    return None
