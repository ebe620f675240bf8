"""`rotex serve` at 100,000 images: warm against cold queries, browsing, and 20 clients."""

import contextlib
import functools
import http.client
import json
import os
import shutil
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil

from benchmarks import harness, sets
from benchmarks.harness import format_duration, print_table_header, print_table_row
from benchmarks.large_index import build_large_index

IMAGE_COUNT, SEED_IMAGE_COUNT, CLIENT_COUNT = 100_000, 1000, 20


def prepare_index(data_directory, image_count):
    """Return the index's path, and the paths of crops that it does not contain."""
    crops = sets.list_files(sets.make_small_files(data_directory))
    if not Path(index_path := f"served{image_count}.h5").exists():
        for number, crop in enumerate(crops[::2][:SEED_IMAGE_COUNT]):
            os.makedirs(f"seed/{number // 10:02}", exist_ok=True)
            shutil.copy(crop, f"seed/{number // 10:02}/{number:03}.png")
        build_large_index("seed", index_path, image_count, ["texture", "color"])
    return index_path, crops[1::2]


@contextlib.contextmanager
def start_server(index_path):
    """Yield the server's process, and a function that sends a request over a new connection."""
    command = [harness.ROTEX, "serve", "--port", "0", "--index", index_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        url = urlsplit(process.stdout.readline().decode().strip())
        headers = {"Authorization": f"Bearer {url.query.removeprefix('token=')}"}

        def send_request(path, body=None):
            with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
                connection.request("POST" if body else "GET", path, body, headers)
                response = connection.getresponse()
                assert response.status == 200, response.read()
                return response.read()

        try:
            yield psutil.Process(process.pid), send_request
        finally:
            process.terminate()


def measure_latency(data_directory):
    index_path, queries = prepare_index(data_directory, IMAGE_COUNT)
    with start_server(index_path) as (server, send_request):

        def time_request(*arguments):
            return harness.measure_call(functools.partial(send_request, *arguments)).seconds

        def read_cpu_seconds():
            """Return the CPU time of the finished commands, and that of the server."""
            return np.array([sum(os.times()[2:4]), sum(server.cpu_times()[:2])])

        send_request("/api/query", queries[-1].read_bytes())
        initial_cpu_seconds = read_cpu_seconds()
        timings = [
            (
                harness.measure_rotex("query", query, "--index", index_path).seconds,
                time_request("/api/query", query.read_bytes()),
            )
            for query in queries[: harness.choose_sample_size(21, 7)]
        ]
        print_table_header("One query among 100,000", "Command", "Server", "Speedup")
        for title, (cold, warm) in {
            "Median wall time": map(statistics.median, zip(*timings, strict=True)),
            "Mean CPU time": ((read_cpu_seconds() - initial_cpu_seconds) / len(timings)).tolist(),
        }.items():
            print_table_row(title, format_duration(cold), format_duration(warm), cold / warm)
        print_table_header("Browsing 100,000", "Wall time")
        for title, path in {
            "Labels and directories, once per index version": "/overview",
            "The last 120 rows": "/view/info?start=99880&count=120",
            "120 rows of one label": "/view/info?label=50&count=120",
            "A thumbnail": "/images/99999",
        }.items():
            print_table_row(title, format_duration(time_request(path)))


def measure_concurrency(data_directory):
    """Each response must equal the command's output on one of two alternating indexes."""
    first_index, crops = prepare_index(data_directory, IMAGE_COUNT)
    index_paths = first_index, prepare_index(data_directory, IMAGE_COUNT + SEED_IMAGE_COUNT)[0]
    queries = crops[:: len(crops) // CLIENT_COUNT][:CLIENT_COUNT]
    large_query = sets.list_files(sets.make_large_files(data_directory, 1))[0]
    expected = {query: [] for query in [*queries, large_query]}
    for index_path in index_paths:
        records = harness.read_records("query", *expected, "-n", 100, "--index", index_path)
        for query, rankings in expected.items():
            rankings.append([r | {"query": "-"} for r in records if r["query"] == str(query)])

    def install_index(index_path):
        shutil.copy(index_path, "next.h5")
        os.replace("next.h5", "served.h5")

    def run_client(query):
        """Return whether each response is correct."""
        request_count = 1 if query == large_query else harness.choose_sample_size(25, 3)
        bodies = [
            send_request("/api/query?n=100", query.read_bytes()) for _ in range(request_count)
        ]
        return [json.loads(body) in expected[query] for body in bodies]

    install_index(first_index)
    print_table_header("Among 100,000", "Responses", "Correct", "Per second", "Updates", "Peak MB")
    with (
        start_server("served.h5") as (server, send_request),
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        for title, client_queries, is_updating in [
            ("1 client", queries[:1], False),
            (f"{CLIENT_COUNT} clients", queries, False),
            (f"{CLIENT_COUNT} clients, the index replaced every second", queries, True),
            (f"{CLIENT_COUNT} clients, 12-megapixel JPEGs", [large_query] * CLIENT_COUNT, False),
        ]:
            start_time, peak_bytes, update_count = time.perf_counter(), 0, 0
            futures = [pool.submit(run_client, query) for query in client_queries]
            while not all(future.done() for future in futures):
                peak_bytes = max(peak_bytes, server.memory_info().rss)
                if is_updating and time.perf_counter() - start_time > update_count:
                    update_count += 1
                    install_index(index_paths[update_count % 2])
                time.sleep(0.02)
            checks = [is_correct for future in futures for is_correct in future.result()]
            rate = len(checks) / (time.perf_counter() - start_time)
            print_table_row(title, len(checks), sum(checks), rate, update_count, peak_bytes >> 20)


if __name__ == "__main__":
    harness.run_benchmarks(__doc__, {"warm": measure_latency, "clients": measure_concurrency})
