"""Requests to the Hub that survive outages and rate limits, and downloads that survive the process."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

lazy import fsspec
lazy from huggingface_hub import errors, get_session
lazy from huggingface_hub.utils import parse_ratelimit_headers

from lmaudit.errors import UserError, format_error
from lmaudit.progress import format_duration, log
from lmaudit.store import compute_cache_key, write_atomically

BLOCK_BYTES = 1 << 21
RETRY_SECONDS = 600
"""How long one request is repeated."""
FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 1, 60
_RESUME_ADVICE = "The same command goes on from what was downloaded."


class RequestRetrier:
    """Repeats a request after a 408, a 429 or a 5xx, and after a network error once the Hub has answered."""

    def __init__(self) -> None:
        self.has_answered = False

    def send_request(self, send: Callable[..., Any], request: Any, **options: Any) -> Any:
        start_time, backoff_seconds = time.monotonic(), FIRST_DELAY_SECONDS
        while True:
            try:
                response = send(request, **options)
            except Exception as error:
                if not (self.has_answered and is_network_error(error)):
                    raise
                problem, delay_seconds = f"{type(error).__name__}: {error}", None
            else:
                self.has_answered = True
                if response.status_code not in (408, 429) and response.status_code < 500:
                    return response
                response.close()
                problem = f"HTTP {response.status_code} {response.reason_phrase}"
                delay_seconds = _read_requested_delay(response)
            delay_seconds = (
                backoff_seconds if delay_seconds is None else max(FIRST_DELAY_SECONDS, delay_seconds)
            )
            # The query of a redirected request holds a signature.
            problem = f"{problem} for {request.url.host}{request.url.path}"
            if (elapsed_seconds := time.monotonic() - start_time) + delay_seconds > RETRY_SECONDS:
                raise UserError(
                    f"The Hub is unavailable: {problem}, after {format_duration(elapsed_seconds)} of "
                    f"retries. Try again in {format_duration(delay_seconds)} or later. {_RESUME_ADVICE}"
                )
            log.warning("%s. Retrying in %s.", problem, format_duration(delay_seconds))
            time.sleep(delay_seconds)
            backoff_seconds = min(2 * backoff_seconds, MAX_DELAY_SECONDS)


def is_network_error(error: Exception) -> bool:
    return type(error).__module__.startswith("httpx")


def _read_requested_delay(response: Any) -> float | None:
    """Return the seconds in `Retry-After`, as a number or a date, or in an exhausted `RateLimit`."""
    if (limit := parse_ratelimit_headers(response.headers)) and limit.remaining == 0:
        return float(limit.reset_in_seconds)
    value = response.headers.get("Retry-After", "")
    try:
        return float(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return None


@contextmanager
def retry_requests() -> Iterator[None]:
    """Apply a `RequestRetrier` to the HTTP client that `huggingface_hub` and `datasets` share.

    Their own retries cover only some calls, and they report a failure of the others as a missing file.
    """
    client: Any = get_session()
    send = client.send
    client.send = partial(RequestRetrier().send_request, send)
    try:
        yield
    finally:
        client.send = send


class RemoteFile(Path):
    """A readable `fsspec` URL. Each block is downloaded once, into `block_directory`."""

    url: str
    block_directory: Path

    @classmethod
    def from_url(cls, url: str, download_directory: Path) -> RemoteFile:
        file = cls(url)
        file.url, file.block_directory = url, download_directory / compute_cache_key({"url": url})
        return file

    def __str__(self) -> str:
        return getattr(self, "url", None) or super().__str__()

    def open(self, *_: Any, **__: Any) -> Any:
        return io.BufferedReader(_BlockReader(self))

    @cached_property
    def size(self) -> int:
        with self._open_remote() as file:
            return int(file.size)

    def read_block(self, block_index: int, offset: int, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes from `offset` in a block."""
        start, path = block_index * BLOCK_BYTES, self.block_directory / f"{block_index * BLOCK_BYTES}"
        block_bytes = min(BLOCK_BYTES, self.size - start)
        if not path.exists() or path.stat().st_size != block_bytes:
            with self._open_remote() as file, write_atomically(path) as temporary_path:
                file.seek(start)
                if temporary_path.write_bytes(file.read(block_bytes)) != block_bytes:
                    raise ConnectionError(
                        f"the server did not send the {block_bytes} bytes at offset {start}"
                    )
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(byte_count)

    @contextmanager
    def _open_remote(self) -> Iterator[Any]:
        """Yield the remote file. An OSError becomes a UserError, since a parser would blame the format."""
        try:
            filesystem, path = fsspec.url_to_fs(self.url)
            with filesystem.open(path, "rb", cache_type="none") as file:
                yield file
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            advice = "Get access to the data set, and run `hf auth login`. " * (status in (401, 403))
            raise UserError(
                f"The Hub answered HTTP {status} {error.response.reason_phrase} for {self}. "
                f"{advice}{_RESUME_ADVICE}"
            ) from None
        except OSError as error:
            raise UserError(f"Cannot download {self}: {format_error(error)}") from None


class _BlockReader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.file.size}
        self.position = origins[whence] + offset
        return self.position

    def readinto(self, buffer: Any) -> int:
        if self.position >= self.file.size:
            return 0
        data = self.file.read_block(*divmod(self.position, BLOCK_BYTES), len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
