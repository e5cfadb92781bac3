"""Where a bucket is, and with which credentials it is reached.

obstore knows the variables, and the roles of pods and machines. What else the providers' tools honour is found here.
"""

import importlib
import json
import os
import re
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from goodput.errors import UsageError
from goodput.store.bucket_errors import LoginError
from goodput.utils.log import ignoring

ASK_EVERY = timedelta(minutes=1)
"""For a profile's credentials. botocore renews a token only if it is asked in that token's last 15 minutes."""

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_TIMEOUT = 10.0


def options(bucket: str, region: str | None) -> dict[str, Any]:
    """For obstore's `from_url`. `region` is the bucket's own, if a server has said which that is."""
    scheme, _, name = bucket.partition("://")
    if scheme == "gs":
        return _google_options()
    if scheme != "s3":
        return {}
    found = _profile_options(name) if _has_aws_files() else {}
    if endpoint := endpoint_from_variables():
        found.setdefault("endpoint", endpoint)
    if region := region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or found.get("region"):
        found["region"] = region
        if region.startswith("cn-"):  # obstore knows only amazonaws.com
            found.setdefault("endpoint", f"https://s3.{region}.amazonaws.com.cn")
    return found


def endpoint_from_variables() -> str | None:
    return next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)


def ask_region(bucket: str, config: dict[str, Any]) -> str | None:
    """S3 names it in any answer about the bucket, even to a request that is not signed. `config` is obstore's."""
    url = config.get("endpoint") or f"https://s3.{config.get('region', 'us-east-1')}.amazonaws.com"
    if not (config.get("endpoint") and str(config.get("virtual_hosted_style_request")).lower() == "true"):
        url = f"{url.rstrip('/')}/{bucket.removeprefix('s3://')}"
    with ignoring(OSError, ValueError):
        try:
            reply = urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=_TIMEOUT)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            region = reply.headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[a-z0-9-]{1,40}", region) else None
    return None


class _ProfileCredentials:
    """Gives obstore what botocore has. obstore's own provider says that any token has 30 minutes left."""

    refresh_threshold = timedelta(0)

    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials

    def __call__(self) -> dict[str, Any]:
        try:
            keys = self._credentials.get_frozen_credentials()
        except Exception as error:  # botocore's have no common base
            raise LoginError.of(error) from None
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + ASK_EVERY,
        }


def _has_aws_files() -> bool:
    paths = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _AWS_FILES.items())  # noqa: PTH111
    return bool(os.environ.get("AWS_PROFILE")) or any(map(os.path.isfile, paths))


def _profile_options(name: str) -> dict[str, Any]:
    import boto3
    import botocore
    from botocore.config import Config
    from botocore.exceptions import ConfigParseError, InvalidConfigError, PartialCredentialsError, ProfileNotFound

    found: dict[str, Any] = {}
    try:
        session = boto3.Session()
        theirs, amazons = (
            session.client("s3", config=Config(signature_version=botocore.UNSIGNED, ignore_configured_endpoint_urls=no))
            for no in (None, True)
        )
        credentials = None if os.environ.get("AWS_ACCESS_KEY_ID") else session.get_credentials()
    except (ConfigParseError, InvalidConfigError, PartialCredentialsError, ProfileNotFound) as error:
        raise UsageError(f"cannot use your AWS profile for s3://{name} ({error})") from None
    except Exception as error:  # a profile's `credential_process` runs at once
        raise LoginError.of(error) from None
    if credentials:
        found["credential_provider"] = _ProfileCredentials(credentials)
    if session.region_name:
        found["region"] = session.region_name
    if (endpoint := theirs.meta.endpoint_url) != amazons.meta.endpoint_url:
        found["endpoint"] = endpoint
        if (theirs.meta.config.s3 or {}).get("addressing_style") == "virtual":
            found |= {"endpoint": endpoint.replace("://", f"://{name}.", 1), "virtual_hosted_style_request": True}
    return found


def _google_options() -> dict[str, Any]:
    """obstore reads the files of service accounts and of users, but not federated or impersonating ones."""
    usual = Path(os.environ.get("HOME", ""), ".config/gcloud/application_default_credentials.json")
    path = Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or usual)
    kind = None
    with ignoring(OSError, ValueError, KeyError, TypeError):
        kind = json.loads(path.read_bytes())["type"]
    if kind not in ("external_account", "external_account_authorized_user", "impersonated_service_account"):
        return {}
    try:
        from obstore.auth.google import GoogleCredentialProvider

        credentials, _ = importlib.import_module("google.auth").load_credentials_from_file(path, scopes=[_GOOGLE_SCOPE])
        provider = GoogleCredentialProvider(credentials)
    except ImportError:
        raise UsageError(f"{path} is of the type {kind}, which needs: pip install 'google-auth[requests]'") from None
    except Exception as error:
        raise LoginError.of(error) from None
    return {"credential_provider": provider}
