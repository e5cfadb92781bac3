"""The store in S3, Google Cloud Storage or Azure Blob Storage. It needs conditional writes.

An object cannot be appended to. So a `.jsonl` key is kept in pages, `KEY`, `KEY.1`, `KEY.2` and so on, of which only
the last is ever written again.

The default intervals give these estimates of the requests a second. At rest, the leader's lease, ledger and requests
take about 5, whatever the job's size. At most 16 nodes send their logs, with one request for each that has grown. A
spare takes 0.5 to look for compiled code, and as many again for each of up to 8 archives. An election among 1,000 nodes
takes about 4,100 reads until one has won, and at most one more read and one write from each node.
"""

import contextlib
import errno
import itertools
import os
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeVar, cast

import obstore
from obstore import exceptions
from obstore.store import ObjectStore, from_url

from goodput.errors import UsageError
from goodput.store import bucket_access
from goodput.store.bucket_errors import LoginError, describe
from goodput.store.pacing import Pacer
from goodput.utils.log import ignoring, logger

if TYPE_CHECKING:
    from obstore import PutMode

T = TypeVar("T")

# How long throttling and outages are retried within one call. Callers try again after that.
METADATA_RETRY_TIMEOUT = 10.0
TRANSFER_RETRY_TIMEOUT = 180.0

_clients: dict[tuple[str, Hashable], object] = {}
_making_client = threading.RLock()
_regions: dict[str, str] = {}
"""Of the buckets that have turned out not to be where the settings say."""
_pacer = Pacer()

PAGE = 256 << 10
PART = 16 << 20
PARTS_AT_ONCE = 6
_MOST_PARTS = 10_000
_CLOCK_RESOLUTION = 1.0


def client(bucket: str, retry_for: float) -> ObjectStore:
    """`bucket` is a URL such as `s3://name`."""
    return _shared((bucket, retry_for), lambda: _new_client(bucket, retry_for))


def _shared(key: tuple[str, Hashable], make: Callable[[], T]) -> T:
    """Each client is made once: making a dozen of boto3's at a time delays the heartbeats by seconds."""
    if (found := _clients.get(key)) is None:  # so that the users of other clients do not wait
        with _making_client:
            if (found := _clients.get(key)) is None:
                found = _clients[key] = make()
    return cast("T", found)


def _options(bucket: str) -> dict[str, Any]:
    return _shared((bucket, "options"), lambda: bucket_access.options(bucket, _regions.get(bucket)))


def _renew(bucket: str, used: ObjectStore) -> None:
    """Have the next request read the settings and the credentials again, unless another thread has seen to that."""
    with _making_client:
        if any(each is used for each in _clients.values()):
            for key in [key for key in _clients if key[0] == bucket]:
                del _clients[key]


def _new_client(bucket: str, retry_for: float) -> ObjectStore:
    retries: Any = {
        "max_retries": 1000,
        "retry_timeout": timedelta(seconds=retry_for),
        "backoff": {
            "init_backoff": timedelta(seconds=min(retry_for / 100, 0.1)),
            "max_backoff": timedelta(seconds=retry_for / 20),
        },
    }
    # Plain HTTP is used only with an endpoint that the user has given as such.
    options: Any = {"allow_http": True, "timeout": timedelta(seconds=max(retry_for / 2, 30))}
    try:
        return from_url(bucket, client_options=options, retry_config=retries, **_options(bucket))
    except (exceptions.BaseError, ValueError) as error:
        hint = "; does this machine have CA certificates?" if "builder error" in str(error) else ""
        raise UsageError(f"cannot use {bucket} ({str(error).splitlines()[0]}){hint}") from None


def abort_s3_uploads(bucket: str, prefix: str) -> None:
    """The parts of an unfinished upload are billed, and obstore cannot list them."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    def make() -> Any:
        endpoint = bucket_access.endpoint_from_variables()
        return boto3.Session().client("s3", _regions.get(bucket) or os.environ.get("AWS_REGION"), endpoint_url=endpoint)

    name = bucket.removeprefix("s3://")
    with ignoring(BotoCoreError, ClientError):
        s3 = _shared((bucket, "boto3"), make)
        for page in s3.get_paginator("list_multipart_uploads").paginate(Bucket=name, Prefix=prefix):
            for upload in page.get("Uploads", []):
                s3.abort_multipart_upload(Bucket=name, Key=upload["Key"], UploadId=upload["UploadId"])


def _has_mended(bucket: str, used: ObjectStore, error: OSError) -> bool:
    """Whether a request that failed with this client may succeed with a new one."""
    is_vague = error.strerror == "HTTP 400"  # an answer to HEAD has no body, and so no code
    if bucket.startswith("s3:") and (error.errno == errno.EREMOTE or is_vague):
        config: dict[str, Any] = dict(getattr(used, "config", {}))
        if (region := bucket_access.ask_region(bucket, config)) and region != config.get("region"):
            logger.debug("%s is in %s", bucket, region)
            _regions[bucket] = region
        elif not is_vague:
            return False
    elif error.errno != errno.EKEYEXPIRED:  # after which another program may have put new keys in the profile
        return False
    _renew(bucket, used)
    return True


class Bucket:
    """A `Store` whose keys are objects."""

    def __init__(self, bucket: str, prefix: str = "") -> None:
        self._bucket = bucket
        self._prefix = prefix
        self._last_written: dict[str, tuple[str, bytes, PutMode]] = {}
        """For each key of `write_at`: its newest page, that page's content, and the condition for replacing it."""

    def under(self, folder: str) -> "Bucket":
        return Bucket(self._bucket, self._name(folder))

    def read(self, key: str, offset: int = 0, length: int = -1) -> bytes:
        if not key.endswith(".jsonl"):
            return self._get(key)[0][offset : None if length < 0 else offset + length]
        data = bytearray()
        skip = offset % PAGE
        for number in itertools.count(offset // PAGE):
            page = b""
            with ignoring(*[FileNotFoundError] if number else []):
                page = self._get(_page(key, number))[0]
            data += page
            if len(page) < PAGE or 0 <= length <= len(data) - skip:
                break
        return bytes(data[skip : None if length < 0 else skip + length])

    def write(self, key: str, data: bytes, *, sync: bool = False) -> None:
        self._put(key, data, "overwrite")

    def create(self, key: str, data: bytes, *, private: bool = False) -> bool:
        """Who may read a key is up to the bucket's own policy."""
        with contextlib.suppress(FileNotFoundError):  # every node tries some keys, and a refused write counts too
            return self._get(key)[0] == data
        try:
            self._put_if(key, data, "create")
        except FileExistsError:
            return False
        return True

    def write_at(self, key: str, offset: int, data: bytes, *, sync: bool) -> None:
        """Each write is conditional, so that one which had timed out cannot land later and undo those after it."""
        while data:
            name = _page(key, offset // PAGE)
            start = offset % PAGE
            piece = data[: PAGE - start]
            data = data[PAGE - start :]
            known, page, condition = self._last_written.pop(key, ("", b"", "create"))
            if known != name:
                page = b""
                condition = "create"
                with contextlib.suppress(FileNotFoundError):
                    page, condition = self._get(name)
            page = page[:start].ljust(start, b"\0") + piece + page[start + len(piece) :]
            self._last_written[key] = name, page, self._put_if(name, page, condition)
            offset += len(piece)

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._ask(key, lambda store: obstore.delete(store, self._name(key)))

    def list(self, folder: str) -> list[str]:
        found = self._ask(folder, lambda store: obstore.list_with_delimiter(store, self._name(folder)))
        paths = {*found["common_prefixes"], *(each["path"] for each in found["objects"])} - {self._name(folder)}
        return [name for path in paths if not (name := path.rpartition("/")[2]).startswith(".")]

    def make_folder(self, folder: str) -> None:
        """A bucket has none."""

    def age(self, key: str) -> float:
        """Never less than the true age, which the store gives only in whole seconds."""
        now = time.time()
        clock = str(PurePosixPath(key).with_name(f".now-{uuid.uuid4().hex}"))  # many nodes may ask at once
        with ignoring(PermissionError):  # whoever may only read the run has to trust their own clock
            self.write(clock, b"")
            try:
                now = self._head(clock)["last_modified"].timestamp()
            finally:
                self.delete(clock)
        return now - self._head(key)["last_modified"].timestamp() + _CLOCK_RESOLUTION

    def size(self, key: str) -> int:
        return self._head(key)["size"]

    def read_range(self, key: str, start: int, length: int) -> memoryview:
        def get(store: ObjectStore) -> memoryview:
            return memoryview(obstore.get_range(store, self._name(key), start=start, length=length))

        try:
            return self._ask(key, get, is_transfer=True)
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return memoryview(b"")

    def upload(self, key: str, source: Path, on_bytes: Callable[[int], None]) -> None:
        with source.open("rb", buffering=0) as file, _pacer.turn(self._url(key)):
            size = os.fstat(file.fileno()).st_size
            part = max(PART, -(-size // _MOST_PARTS))

            def parts() -> Iterator[bytes]:
                for start in range(0, size, part):
                    yield (data := os.pread(file.fileno(), min(part, size - start), start))
                    on_bytes(len(data))

            def put(store: ObjectStore) -> None:
                content = parts() if size > part else b"".join(parts())
                obstore.put(store, self._name(key), content, chunk_size=part, max_concurrency=PARTS_AT_ONCE)

            self._ask(key, put, is_transfer=True)

    def sync(self, folder: str) -> None:
        """Each write is durable by itself."""

    def keys(self, folder: str) -> Sequence[str]:
        top = self._name(folder)
        found = self._ask(folder, lambda store: obstore.list(store, top).collect())
        return [each["path"].removeprefix(top).lstrip("/") for each in found if each["path"] != top]

    def abort_uploads(self, folder: str) -> None:
        """Google's and Azure's stores are left to their own lifecycle rules."""
        if self._bucket.startswith("s3:"):
            abort_s3_uploads(self._bucket, f"{self._name(folder)}/")

    def require_conditional_writes(self) -> None:
        """Some servers take the headers and ignore them, and every agent would then believe that it leads."""
        keys = [
            f".trial-{uuid.uuid4().hex}" for _ in range(3)
        ]  # one for each case, since a key's writes are spaced out
        try:
            tags = [self._put_if(key, key.encode(), "create") for key in keys]
            self._put_if(keys[0], b"", tags[0])
            wrong: dict[str, PutMode] = {keys[1]: "create", keys[2]: tags[0]}
            for key, condition in wrong.items():
                try:
                    self._put(key, b"", condition)
                except OSError as error:
                    if error.errno not in (errno.EEXIST, errno.ESTALE):
                        raise
                else:
                    raise OSError(errno.EOPNOTSUPP, "it ignores If-None-Match or If-Match, which goodput needs")
        finally:
            with ignoring(OSError):
                for key in keys:
                    self.delete(key)

    def _get(self, key: str) -> "tuple[bytes, PutMode]":
        def get(store: ObjectStore) -> "tuple[bytes, PutMode]":
            found = obstore.get(store, self._name(key))
            meta = found.meta
            return bytes(found.bytes()), _unchanged_since(meta)

        return self._ask(key, get)

    def _put(self, key: str, data: bytes, mode: "PutMode") -> "PutMode":
        with _pacer.turn(self._url(key)):
            done = self._ask(
                key, lambda store: obstore.put(store, self._name(key), data, mode=mode, use_multipart=False)
            )
        return _unchanged_since(done)

    def _put_if(self, key: str, data: bytes, condition: "PutMode") -> "PutMode":
        """The client repeats a request whose answer was lost, and is then refused for what the first one wrote."""
        try:
            return self._put(key, data, condition)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ESTALE):
                raise
            try:
                there, unchanged = self._get(key)
            except FileNotFoundError:
                raise OSError(errno.EAGAIN, "another write of it is under way", self._url(key)) from None
            if there != data:
                raise
            return unchanged

    def _head(self, key: str) -> "obstore.ObjectMeta":
        return self._ask(key, lambda store: obstore.head(store, self._name(key)))

    def _ask(self, key: str, request: Callable[[ObjectStore], T], *, is_transfer: bool = False) -> T:
        """Make a request about `key`, and once more if a new client may do better. Its errors become OSError."""
        retry_for = TRANSFER_RETRY_TIMEOUT if is_transfer else METADATA_RETRY_TIMEOUT
        is_repeated = False
        while True:
            store = None
            try:
                return request(store := client(self._bucket, retry_for))
            except (exceptions.BaseError, FileNotFoundError, NotImplementedError, LoginError) as error:
                failure = OSError(*describe(error), self._url(key))
                if is_repeated or store is None or not _has_mended(self._bucket, store, failure):
                    raise failure from None
            is_repeated = True

    def _name(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def _url(self, key: str) -> str:
        return f"{self._bucket}/{self._name(key)}"


def _unchanged_since(found: Mapping[str, Any]) -> "PutMode":
    return cast("PutMode", {key: found[key] for key in ("e_tag", "version") if found[key]})


def _page(key: str, number: int) -> str:
    return f"{key}.{number}" if number else key
