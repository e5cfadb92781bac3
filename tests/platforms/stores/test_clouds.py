"""What the clouds' stores do and the tests' own server does not: regions, profiles, tokens and limits."""

import contextlib
import errno
import hashlib
import itertools
import json
import re
import subprocess
import sys
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta

import pytest

from goodput.errors import UsageError
from goodput.harness.control.retries import is_outage
from goodput.store import bucket, bucket_access, pacing
from goodput.store.bucket import Bucket
from goodput.store.location import locate
from goodput.store.run_dir import RunDir
from goodput.utils.threads import map_in_threads
from tests.support.clouds import forward, stand_in, without_cloud_settings

OK = 200, ""


def error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>quotes the-secret</Message></Error>"


def signed_by(request):
    """The access key and the region."""
    found = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", request.headers.get("Authorization", ""))
    return found.groups() if found else (None, None)


def in_minutes(minutes):
    return datetime.now(UTC) + timedelta(minutes=minutes)


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """The folder `~/.aws`."""
    (tmp_path / ".aws").mkdir()
    with without_cloud_settings(monkeypatch, tmp_path):
        monkeypatch.setattr(bucket, "METADATA_RETRY_TIMEOUT", 0.2)
        yield tmp_path / ".aws"


@pytest.fixture
def serve(aws):
    with contextlib.ExitStack() as stack:
        yield lambda respond: stack.enter_context(stand_in(respond))


@pytest.fixture
def store(serve, monkeypatch):
    """`store(respond)` is a bucket on a stand-in, reached by variables alone."""

    def make(respond):
        variables = {"ENDPOINT_URL": serve(respond), "ACCESS_KEY_ID": "dummy-key", "SECRET_ACCESS_KEY": "dummy-secret"}
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        return Bucket("s3://test")

    return make


@pytest.mark.parametrize("configured", [None, "us-west-2"])
@pytest.mark.parametrize("refusal", [error(301, "PermanentRedirect"), error(400, "AuthorizationHeaderMalformed")])
@pytest.mark.parametrize("call", [lambda store: store.write("key", b""), lambda store: store.size("key")])
def test_a_bucket_is_found_in_its_own_region(store, monkeypatch, configured, refusal, call):
    def respond(request):
        regions.append(signed_by(request)[1])
        return OK if regions[-1] == "eu-west-1" else (*refusal, {"x-amz-bucket-region": "eu-west-1"})

    regions = []
    if configured:
        monkeypatch.setenv("AWS_REGION", configured)
    call(found := store(respond))
    found.size("key")
    assert regions == [configured or "us-east-1", None, "eu-west-1", "eu-west-1"]


def test_china_has_its_own_endpoints(aws):
    assert bucket_access.options("s3://b", "cn-north-1")["endpoint"] == "https://s3.cn-north-1.amazonaws.com.cn"
    assert "endpoint" not in bucket_access.options("s3://b", "eu-west-1")


@pytest.mark.parametrize(
    ("answer", "words", "may_pass"),
    [
        (error(301, "PermanentRedirect"), "another region; set AWS_REGION", False),
        (error(404, "NoSuchBucket"), "no such bucket", False),
        (error(403, "InvalidAccessKeyId"), "does not know this access key", False),
        (error(403, "AccessDenied"), "HTTP 403 AccessDenied: these credentials may not", False),
        (error(400, "ExpiredToken"), "credentials have expired", True),
        (error(403, "RequestTimeTooSkewed"), "clock is wrong", True),
        (error(503, "SlowDown"), "throttling", True),
        ((429, ""), "HTTP 429: the store is throttling", True),
        (error(500, "InternalError"), "HTTP 500 InternalError", True),
        (None, "connection closed by 127.0.0.1:", True),
    ],
)
def test_an_error_names_its_cause(store, answer, words, may_pass):
    with pytest.raises(OSError, match=words) as raised:
        store(lambda _: answer).write("key", b"")
    assert is_outage(raised.value) == may_pass and "secret" not in str(raised.value)


def test_a_server_that_is_down_and_missing_credentials_are_named(store, serve, monkeypatch):
    store(lambda _: OK)
    with stand_in(lambda _: OK) as closed:
        monkeypatch.setenv("AWS_ENDPOINT_URL", closed)
    with pytest.raises(OSError, match=f"connection refused by {closed.removeprefix('http://')}"):
        Bucket("s3://one").write("key", b"")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", closed)
    with pytest.raises(OSError, match="no credentials were found"):
        Bucket("s3://two").write("key", b"")


@pytest.mark.parametrize(
    "endpoint", ["endpoint_url = {}", "services = ours\n[services ours]\ns3 =\n  endpoint_url = {}"], ids=["all", "s3"]
)
@pytest.mark.parametrize("profile", ["default", "profile other"])
def test_a_profile_gives_its_endpoint_region_and_keys(aws, serve, monkeypatch, profile, endpoint):
    seen = []
    url = serve(lambda request: seen.append(signed_by(request)) or (200, "<Result/>"))
    keys = "aws_access_key_id = dummy-key\naws_secret_access_key = dummy-secret"
    (aws / "config").write_text(f"[{profile}]\nregion = auto\n{keys}\n{endpoint.format(url)}\n")
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", "other")
    assert bucket.client("s3://test", 1.0).config["endpoint"] == url  # before any request, which might leave
    Bucket("s3://test").write("key", b"")
    Bucket("s3://test").abort_uploads("folder")
    assert seen == [("dummy-key", "auto")] * 2


def test_a_profile_may_ask_for_the_bucket_in_the_hosts_name(aws):
    (aws / "config").write_text("[default]\nendpoint_url = https://store.invalid\ns3 =\n  addressing_style = virtual\n")
    wanted = {"endpoint": "https://b.store.invalid", "virtual_hosted_style_request": True}
    assert bucket_access.options("s3://b", None) == wanted


def test_a_profile_that_is_missing_or_cannot_log_in_is_named(aws, serve, monkeypatch):
    login = "credential_process = sh -c 'echo the-secret >&2; exit 1'"
    (aws / "config").write_text(f"[default]\nendpoint_url = {serve(lambda _: OK)}\n{login}\n")
    with pytest.raises(OSError, match="credential_process has failed") as raised:
        Bucket("s3://test").write("key", b"")
    assert "the-secret" not in str(raised.value)
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(UsageError, match=r"profile \(typo\) could not be found"):
        Bucket("s3://test").write("key", b"")


def test_a_token_is_renewed_before_it_expires(aws, serve, monkeypatch):
    def issue(key, minutes):
        token = {"AccessKeyId": key, "SecretAccessKey": "s", "SessionToken": "t"}
        (aws / "token").write_text(json.dumps({"Version": 1, "Expiration": in_minutes(minutes).isoformat(), **token}))

    seen = []
    url = serve(lambda request: seen.append(signed_by(request)[0]) or OK)
    (aws / "config").write_text(f"[default]\nendpoint_url = {url}\ncredential_process = cat {aws / 'token'}\n")
    assert timedelta(minutes=10) > bucket_access.ASK_EVERY  # what botocore leaves of a token at the least
    monkeypatch.setattr(bucket_access, "ASK_EVERY", timedelta(0))
    issue("old", 12)
    Bucket("s3://test").read("key")
    issue("new", 60)
    time.sleep(0.2)  # obstore asks no more often
    Bucket("s3://test").read("key")
    assert seen == ["old", "new"]


def test_keys_that_another_program_has_renewed_are_read_again(aws, serve):
    def issue(key):
        (aws / "credentials").write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = s\n")

    valid = "old"
    url = serve(lambda request: OK if signed_by(request)[0] == valid else error(400, "ExpiredToken"))
    (aws / "config").write_text(f"[default]\nendpoint_url = {url}\n")
    issue("old")
    Bucket("s3://test").read("key")
    valid = "new"
    with pytest.raises(OSError, match="have expired"):
        Bucket("s3://test").read("key")
    issue("new")
    Bucket("s3://test").read("key")


def test_single_sign_on_works_until_its_session_ends(aws, serve):
    def respond(request):
        if request.path.startswith("/federation/credentials"):
            assert request.headers["x-amz-sso_bearer_token"] == "dummy-token"
            keys = {"accessKeyId": "sso-key", "secretAccessKey": "s", "sessionToken": "t"}
            return 200, json.dumps({"roleCredentials": {**keys, "expiration": int(in_minutes(60).timestamp() * 1000)}})
        return OK if signed_by(request)[0] == "sso-key" else error(403, "AccessDenied")

    def write(minutes_left):
        token = {"accessToken": "dummy-token", "expiresAt": in_minutes(minutes_left).strftime("%Y-%m-%dT%H:%M:%SZ")}
        (aws / f"sso/cache/{hashlib.sha1(b'ours').hexdigest()}.json").write_text(json.dumps(token))
        code = "from goodput.store.bucket import Bucket; Bucket('s3://test').write('key', b'')"
        # botocore reads HOME as it is imported.
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr

    url = serve(respond)
    (aws / "sso/cache").mkdir(parents=True)
    profile = f"[default]\nendpoint_url = {url}\nsso_session = ours\nsso_account_id = 1\nsso_role_name = r\n"
    (aws / "config").write_text(f"{profile}[sso-session ours]\nsso_start_url = {url}\nsso_region = us-east-1\n")
    assert write(60) == ""
    assert "run: aws sso login" in write(-1)


def test_googles_federated_credentials_name_the_package_that_they_need(aws, monkeypatch):
    (aws / "google.json").write_text('{"type": "external_account"}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(aws / "google.json"))
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(UsageError, match=r"external_account, which needs: pip install 'google-auth"):
        bucket_access.options("gs://b", None)


def test_threads_write_one_key_a_second_apart_and_others_at_once(store, tmp_path):
    def respond(request):
        written[request.path].append(time.monotonic())
        return OK

    written = defaultdict(list)
    found = store(respond)
    (tmp_path / "file").touch()
    calls = [
        lambda: found.write("a/key", b""),
        lambda: found.under("a").write("key", b""),
        lambda: found.upload("a/key", tmp_path / "file", lambda _: None),
    ]
    list(map_in_threads(lambda call: call(), calls))
    assert [later - earlier >= 1 for earlier, later in itertools.pairwise(written["/test/a/key"])] == [True, True]
    with (pacer := pacing.Pacer()).turn("one"), pacer.turn("other"):
        pass


def test_a_run_is_made_and_led_although_every_writes_first_answer_is_lost(s3, store, monkeypatch):
    def respond(request):
        answer = forward(request, s3)
        write = request.path, request.body, request.headers["If-Match"]
        if request.command == "PUT" and "lost-answers" in request.path and write not in lost:
            lost.add(write)
            return error(500, "InternalError")
        return answer

    lost = set()
    monkeypatch.setattr(bucket, "METADATA_RETRY_TIMEOUT", 10.0)
    store(respond).create("warm/key", b"1")  # a new server can take over 10 s for its first such write
    monkeypatch.setattr(pacing, "INTERVAL", 0.0)
    run = RunDir(locate("s3://test/lost-answers"))
    assert run.create() == run.run_id()
    assert (run.store.create("epochs/1", b"mine"), run.store.create("epochs/1", b"theirs")) == (True, False)
    for offset in range(2):
        run.store.write_at("a.jsonl", offset, b"x", sync=True)
    assert run.store.read("a.jsonl") == b"xx"
    assert sorted(run.store.keys("")) == ["a.jsonl", "epochs/1", "run.json"]


def test_only_what_may_pass_is_an_outage():
    def caused_by(number):
        wrapped = UsageError()
        wrapped.__cause__ = OSError(number, "")
        return wrapped

    numbers = errno.EIO, errno.ECONNREFUSED, errno.ETIMEDOUT, errno.ENOENT, errno.EACCES, errno.ENOSPC
    assert [is_outage(caused_by(number)) for number in numbers] == [True] * 3 + [False] * 3
    assert not is_outage(UsageError())
