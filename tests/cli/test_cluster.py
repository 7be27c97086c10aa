"""`--scheduler`, on a cluster of two workers on this machine."""

import json
import os
import time
from pathlib import Path

import onnx
import pytest

import webnn_native as webnn
from webnn_native.tools import cluster
from webnn_native.tools.subjects import Subject

from ..helpers import needs

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def workers():
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, dashboard_address=None) as local:
        yield local


class Span:
    """A job's report: when it ran, and the files that its model had."""

    def __init__(self, subjects, cache_dir):
        self.found = {"start": time.time(), "files": sorted(map(str, subjects[0].target._source.files))}
        time.sleep(0.3)

    def save(self, path):
        path.write_text(json.dumps(self.found | {"end": time.time()}))


def span(subjects, cache_dir):
    return Span(subjects, cache_dir), True


def test_a_machine_has_one_job_at_a_time_and_its_own_copy_of_the_model(command, workers, monkeypatch):
    onnx.save(onnx.load("m.onnx"), "split.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    monkeypatch.setattr(cluster, "_CHUNK_BYTES", 300)
    subject = Subject.of(webnn.load("split.onnx", needs("reference")), None)
    first, second = (found.saved for found in cluster.on_each_worker(workers.scheduler_address, span, [subject], False))
    assert first["end"] < second["start"] and [Path(file).name for file in first["files"]] == ["split.onnx", "w.bin"]
    assert not any(map(os.path.exists, first["files"] + second["files"]))  # They were copies, and are gone.


def test_parity_gives_one_result_that_compare_and_report_read(command, workers):
    status, text = command(f"parity m.onnx --backend reference --scheduler {workers.scheduler_address} --json p.json")
    assert status == 0 and "Worker 0" in text and "Worker 1" in text
    saved = json.loads(Path("p.json").read_text())
    assert [(part["worker"], part["ok"]) for part in saved["workers"]] == [("0", True), ("1", True)]
    assert command("report p.json --output page.md")[0] == 0 and "p.json, worker 1" in Path("page.md").read_text()
    Path("less.json").write_text(json.dumps(saved | {"workers": saved["workers"][1:]}))
    assert command("compare p.json p.json")[0] == 0 and "REGRESSION worker 0" in command("compare p.json less.json")[1]


def test_bench_survives_a_worker_that_dies(command, workers, monkeypatch):
    call = cluster._Worker._call

    def dying(worker, function, *arguments):
        is_doomed = worker._name == "0" and function is cluster.in_new_process
        return call(worker, os._exit, 1) if is_doomed else call(worker, function, *arguments)

    monkeypatch.setattr(cluster._Worker, "_call", dying)
    status, text = command(
        f"bench m.onnx --backend reference --runs 1 --scheduler {workers.scheduler_address} --json b.json"
    )
    saved = json.loads(Path("b.json").read_text())
    assert status == 1 and "Worker 0 gave no result" in text and saved["lost"][0]["worker"] == "0"
    assert [part["results"][0]["runs"] for part in saved["workers"]] == [1]
