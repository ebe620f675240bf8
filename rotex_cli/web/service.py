"""The state that routes share: the open index, the caches, and the concurrency limits."""

import tempfile
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from rotex_cli.api.index import Index
from rotex_cli.imaging.loader import ImageSource
from rotex_cli.parallel.executors import count_available_cores
from rotex_cli.pipelines.results import QueryResult
from rotex_cli.web.images import MAX_UPLOAD_BYTES, ServedImage, UploadCache, get_file_revision
from rotex_cli.web.jobs import Job, JobCache
from rotex_cli.web.requests import CommandRequest

MAX_CONCURRENCY = 4  # each thread holds a decoded image
MAX_BUFFERED_BYTES = 2**20  # a larger body waits in an unnamed temporary file
FILE_READING_COMMANDS = "dupes", "outliers"  # other jobs read only the index


def limit_body_size(request: Request) -> Request:
    """Return `request` with a body that raises a 413 error past `MAX_UPLOAD_BYTES`."""
    received_bytes = 0

    def check_size(byte_count: int) -> None:
        if byte_count > MAX_UPLOAD_BYTES:
            message = f"the upload exceeds {MAX_UPLOAD_BYTES >> 20} MiB; use the command instead"
            raise HTTPException(413, message)

    async def receive_message() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        check_size(received_bytes := received_bytes + len(message.get("body", b"")))
        return message

    check_size(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive_message)


class Service:
    def __init__(self, index: Index, core_count: int | None) -> None:
        self.index, self.core_count = index, core_count
        self.uploads, self.jobs = UploadCache(), JobCache()
        concurrency = min(core_count or count_available_cores(), MAX_CONCURRENCY)
        # Separate limiters keep thumbnails and queries from blocking each other.
        self._query_limiter = anyio.CapacityLimiter(concurrency)
        self._render_limiter = anyio.CapacityLimiter(concurrency)

    async def run_query[T](self, function: Callable[[], T]) -> T:
        """Call a function that analyzes an image, in a thread."""
        return await anyio.to_thread.run_sync(function, limiter=self._query_limiter)

    async def run_render[T](self, function: Callable[[], T]) -> T:
        """Call a function that lists or renders images, in a thread."""
        return await anyio.to_thread.run_sync(function, limiter=self._render_limiter)

    async def run_query_on_body[T](self, request: Request, function: Callable[[bytes], T]) -> T:
        with tempfile.SpooledTemporaryFile(MAX_BUFFERED_BYTES) as body:
            async for chunk in limit_body_size(request).stream():
                body.write(chunk)
            body.seek(0)
            return await self.run_query(lambda: function(body.read()))

    def resolve_image(self, image_id: str) -> ServedImage:
        with self.index.catalog() as catalog:
            return self.uploads.resolve_id(image_id, catalog)

    def run_on_image(
        self, request: CommandRequest, source: ImageSource, **keywords: Any
    ) -> Sequence[QueryResult[Any]]:
        """Return the result for each page of one image, or raise a 422 error."""
        results = request.run_on_images(self.index, [source], jobs=self.core_count, **keywords)
        for result in results:
            if result.error:
                raise HTTPException(422, result.error)
        return results

    def _compute_input_signature(self, request: CommandRequest) -> Hashable:
        with self.index.catalog() as catalog:
            version = catalog.version
        paths = self.index.paths() if request.command in FILE_READING_COMMANDS else ()
        return version, hash(tuple(map(get_file_revision, paths)))

    async def get_job(self, request: CommandRequest, job_id: str | None = None) -> Job:
        """Return a job whose results are those of the index and the files as they are now.

        With the `job_id` of an earlier response, return that job while it is cached, so that
        polling and scrolling see one consistent result.
        """
        if job := self.jobs.find_job(request.cache_key, job_id):
            return job
        return self.jobs.get_or_start(
            request.cache_key,
            await self.run_render(lambda: self._compute_input_signature(request)),
            lambda progress: request.run_on_collection(self.index, self.core_count, progress),
        )


def get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
