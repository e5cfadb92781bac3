"""One suite for a file system, a bucket and a leader's disk."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from goodput.store import bucket, pacing
from goodput.store.epochs import Epoch, Epochs, Lease
from goodput.store.requests import Drain, send_request, take_requests
from goodput.store.run_dir import RunDir


@pytest.fixture(params=["tmp_path", "served", "in_bucket"])
def run(request):
    (run := RunDir(request.getfixturevalue(request.param) / "a run")).create()
    return run


def test_keys_are_written_read_listed_and_deleted(run):
    run.store.make_folder("folder/inner")
    for key in ("folder/one", "folder/é %2F+", "folder/inner/two"):
        run.store.write(key, b"0123456789")
    assert sorted(run.store.list("folder")) == ["inner", "one", "é %2F+"]
    assert [run.store.read("folder/é %2F+", *part) for part in [(), (7,), (2, 3), (20,)]] == [
        b"0123456789", b"789", b"234", b""
    ]  # fmt: skip
    assert 0 <= run.store.age("folder/one") < 60
    for _ in range(2):
        run.store.delete("folder/one")
    with pytest.raises(FileNotFoundError):
        run.store.read("folder/one")
    assert run.store.list("nothing") == []


def test_of_racing_agents_one_takes_the_epoch_and_all_see_one_run(run):
    def take(number):
        mine = RunDir(run.path)
        return mine.create(), Epochs(mine).take(Epoch(1, Lease(f"n{number}", number)))

    with ThreadPoolExecutor(8) as threads:
        ids, won = zip(*threads.map(take, range(8)), strict=True)
    assert (set(ids), sum(won)) == ({run.run_id()}, 1)
    Epochs(run).renew(renewed := Epoch(1, Lease(f"n{won.index(True)}", won.index(True), beat=7)))
    assert Epochs(run).newest() == renewed


def test_a_ledger_grows_past_its_pages_and_a_repeated_write_changes_nothing(run, monkeypatch):
    monkeypatch.setattr(bucket, "PAGE", 100)
    monkeypatch.setattr(pacing, "INTERVAL", 0.0)
    draw, whole = random.Random(0), b""
    for size in [100, *(draw.randint(1, 250) for _ in range(12))]:
        data = draw.randbytes(size)
        for _ in range(draw.randint(1, 2)):
            run.store.write_at("ledger/1.jsonl", len(whole), data, sync=True)
        whole += data
        start, length = draw.randint(0, len(whole)), draw.randint(0, 300)
        assert run.store.read("ledger/1.jsonl", start, length) == whole[start : start + length]
        assert run.store.read("ledger/1.jsonl") == whole


def test_a_request_is_taken_once(run):
    send_request(run, Drain("n1"))
    assert (take_requests(run), take_requests(run)) == ([Drain("n1")], [])
