"""What only a bucket or a leader's disk can get wrong."""

import contextlib
import json

import boto3
import pytest

from goodput.checkpoint.storage.checkpoints import CheckpointHeader
from goodput.checkpoint.storage.directory import open_checkpoints
from goodput.errors import UsageError, is_transient
from goodput.harness.agent.output import prune_logs
from goodput.ledger.log_names import ATTEMPTS_KEPT, attempt_logs
from goodput.store.location import locate
from goodput.store.outbox import Outbox, pull_code
from goodput.store.rank_logs import logged_attempts, open_log
from goodput.store.run_dir import RunDir
from goodput.utils.threads import map_in_threads
from goodput.utils.writer import rotated
from tests.support.clouds import stand_in, without_cloud_settings

KEY, SECRET = "AKIADUMMYKEY", "dummy-secret-value"


@pytest.fixture
def answering(monkeypatch, tmp_path):
    """`answering(respond)` is a run on a stand-in for S3, which answers each request with a status and a body."""

    def serve(respond):
        monkeypatch.setenv("AWS_ENDPOINT_URL", stack.enter_context(stand_in(respond)))
        return RunDir(locate("s3://stand-in/run"))

    with contextlib.ExitStack() as stack, without_cloud_settings(monkeypatch, tmp_path):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield serve


def test_a_store_that_ignores_conditions_is_refused(answering):
    run = answering(lambda request: (404 if request.command == "GET" else 200, ""))
    with pytest.raises(UsageError, match="it ignores If-None-Match or If-Match"):
        run.create()


def test_throttling_is_retried(answering):
    answers = [(200, ""), *[(503, "<Error><Code>SlowDown</Code></Error>")] * 3]
    answering(lambda _: answers.pop()).store.write("key", b"1")
    assert not answers


def test_a_server_that_quotes_the_credentials_does_not_get_them_into_a_message(answering):
    run = answering(
        lambda got: (403, f"<Error><Code>SignatureDoesNotMatch</Code>{got.headers['Authorization']}</Error>")
    )
    with pytest.raises(UsageError, match="HTTP 403 SignatureDoesNotMatch") as raised:
        run.create()
    cause = raised.value.__cause__
    assert KEY not in f"{raised.value} {cause}" and cause.__suppress_context__ and not is_transient(cause)


@pytest.mark.parametrize(
    "call",
    [lambda store, key: store.write(key, b""), lambda store, key: store.abort_uploads(key)],
    ids=["put", "abort"],
)
def test_threads_share_one_client(answering, monkeypatch, tmp_path, call):
    """A new leader cleans up many folders at once, and a client for each would delay its heartbeats by seconds."""
    store, asked = answering(lambda _: (200, "<Result/>")).store, tmp_path / "asked"
    keys = json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET})
    (tmp_path / "login").write_text(f"echo asked >> {asked}; echo '{keys}'")
    (tmp_path / "credentials").write_text(f"[default]\ncredential_process = sh {tmp_path / 'login'}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    list(map_in_threads(lambda number: call(store, f"key-{number}"), range(32)))
    assert asked.read_text() == "asked\n"


def test_a_log_is_followed_through_a_rotation_and_fetched_files_are_not_sent_back(in_bucket):
    run = RunDir(in_bucket)
    outbox, log, reader = Outbox(), run.logs / "a.log", open_log(in_bucket / "logs/a.log")
    run.logs.mkdir(parents=True)
    log.write_bytes(b"one ")
    outbox.send(run, run.logs)
    outbox.send_code(run, run.imports)
    outbox.push()
    assert (reader.read(), reader.read()) == (b"one ", b"")
    rotated(log).write_bytes(b"one two ")
    log.write_bytes(b"three")
    (in_bucket / "imports/plan").write_bytes(b"old")
    pull_code(run, run.imports)
    (in_bucket / "imports/plan").write_bytes(b"new")
    outbox.push()
    assert reader.read() == b"two three"
    assert ((run.imports / "plan").read_bytes(), (in_bucket / "imports/plan").read_bytes()) == (b"old", b"new")


def test_a_file_leaves_the_machine_only_if_it_was_named(in_bucket):
    run = RunDir(in_bucket)
    sent = ["compiled/a.zip", "logs/attempt-0/rank-0.log", "roles/actor/1/logs/a.log", "set-up/rank-0.pt"]
    for key in [*sent, "token.txt", "logs/other.log", "new/file", "snapshots/rank-0/a", "roles/actor/1/snapshots/a"]:
        (run.local / key).parent.mkdir(parents=True, exist_ok=True)
        (run.local / key).write_text("content")
    outbox, replica = Outbox(), run.replica("actor", 1)
    outbox.send_code(run, run.compiled / "a.zip")
    outbox.send(run, run.logs / "attempt-0")
    outbox.send(replica, replica.logs)
    outbox.send(run, run.set_up(0))
    outbox.send(run, run.set_up(1))
    outbox.push()
    assert sorted(run.store.keys("")) == sent


@pytest.mark.parametrize(("group_rank", "left_in_the_run"), [(0, [1]), (1, [0, 1])])
def test_every_node_prunes_its_own_copy_of_old_logs(served, group_rank, left_in_the_run):
    run = RunDir(served / f"run-{group_rank}")
    for attempt in (0, 1):
        (folder := run.local / attempt_logs(attempt)).mkdir(parents=True)
        (folder / "rank-0.log").write_text("output")
    (outbox := Outbox()).send(run, run.logs)
    outbox.push()
    prune_logs(run, ATTEMPTS_KEPT, group_rank)
    assert logged_attempts(RunDir(run.local)) == [1]
    assert sorted(run.path.store.keys(f"{run.path.key}/logs")) == [f"attempt-{n}/rank-0.log" for n in left_in_the_run]


def test_the_unfinished_upload_of_a_killed_writer_is_cleaned_up(in_bucket):
    checkpoints, client = open_checkpoints(in_bucket), boto3.client("s3")
    staging = checkpoints.staging(CheckpointHeader(step=1, world_size=1, run="run", epoch=1, attempt=0))
    (staging / "part-0.begun").write_bytes(b"")
    for key in (f"{staging.key}/shard", f"{in_bucket.key}/not-ours"):
        client.create_multipart_upload(Bucket="test", Key=key)
    checkpoints.clear_leftovers(2)
    left = client.list_multipart_uploads(Bucket="test", Prefix=in_bucket.key)["Uploads"]
    assert [each["Key"] for each in left] == [f"{in_bucket.key}/not-ours"]
