"""Turn a bucket's errors into an errno and words that name the cause. Pure.

A server's own text can quote the request's credentials, so only its status and its code are kept.
"""

import errno
import os
import re
from typing import NamedTuple

from obstore import exceptions

_ERRNO: dict[type[Exception], int] = {
    FileNotFoundError: errno.ENOENT,
    exceptions.AlreadyExistsError: errno.EEXIST,
    exceptions.PreconditionError: errno.ESTALE,
    exceptions.PermissionDeniedError: errno.EACCES,
    exceptions.UnauthenticatedError: errno.EACCES,
    exceptions.NotSupportedError: errno.EOPNOTSUPP,
    NotImplementedError: errno.EOPNOTSUPP,
}

_ELSEWHERE = "the bucket is in another region; set AWS_REGION to that"
_EXPIRED = errno.EKEYEXPIRED, "the credentials have expired; renew them"
_NO_BUCKET = errno.ENOTDIR, "there is no such bucket"  # ENOENT would say that a key is missing
_THROTTLED = errno.EIO, "the store is throttling requests"
_BAD_KEY = errno.EACCES, "the secret does not match the access key"
# By the server's code, or else by its status.
_ANSWERS = {
    "NoSuchBucket": _NO_BUCKET,
    "ContainerNotFound": _NO_BUCKET,
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "RequestTimeTooSkewed": (errno.EIO, "this machine's clock is wrong"),
    "InvalidAccessKeyId": (errno.EACCES, "the store does not know this access key; is the endpoint right?"),
    "InvalidToken": (errno.EACCES, "the session token is not valid"),
    "SignatureDoesNotMatch": _BAD_KEY,
    "AuthorizationHeaderMalformed": (errno.EREMOTE, _ELSEWHERE),
    "IllegalLocationConstraintException": (errno.EREMOTE, _ELSEWHERE),
    "SlowDown": _THROTTLED,
    "301": (errno.EREMOTE, _ELSEWHERE),
    "401": (errno.EACCES, "the credentials were not accepted"),
    "403": (errno.EACCES, "these credentials may not do that there"),
    "416": (errno.ERANGE, ""),
    "429": _THROTTLED,
    "501": (errno.EOPNOTSUPP, "the store does not support this request"),
}
_NETWORK = {
    "connection refused": "connection refused by {}",
    "connection reset|connection closed|incompletemessage": "connection closed by {}",
    "timed out|timedout": "{} timed out",
    "dns error": "the name {} does not resolve",
    "certificate": "the certificate of {} is not trusted; SSL_CERT_FILE can name your authority's",
    "unreachable|no route to host": "there is no route to {}",
}
_METADATA_SERVERS = ("169.254.169.254", "metadata.google.internal", "/latest/api/token")


class Cause(NamedTuple):
    """The arguments of an OSError."""

    errno: int
    words: str


class LoginError(Exception):
    """A provider's own library could not get credentials. It passes through obstore as text."""

    @classmethod
    def of(cls, error: Exception) -> "LoginError":
        """The library's text is left out, since it can quote what a program has printed."""
        kind = type(error).__name__
        if "SSO" in kind or kind == "TokenRetrievalError":
            return cls("<the single sign-on has expired or is missing; run: aws sso login>")
        if kind == "CredentialRetrievalError" and getattr(error, "kwargs", {}).get("provider") == "custom-process":
            return cls("<the profile's credential_process has failed>")
        return cls(f"<the credentials cannot be fetched or renewed: {kind}>")


def describe(error: Exception) -> Cause:
    text = str(error)
    status = re.search(r"status code: (\d{3})", text)
    if not status and (login := re.search(r"LoginError\b[^<]*<(.*?)>", f"{type(error).__name__} {text}")):
        return Cause(errno.ENOKEY, login[1])
    if any(address in text for address in _METADATA_SERVERS):
        return Cause(errno.ENOKEY, "no credentials were found")
    if "redirect without LOCATION" in text:
        return Cause(errno.EREMOTE, f"HTTP 301: {_ELSEWHERE}")
    number = _ERRNO.get(type(error), errno.EIO)
    if status:
        code = found[1] if (found := re.search(r"<Code>(\w{1,60})</Code>", text)) else ""
        number, meaning = _ANSWERS.get(code) or _ANSWERS.get(status[1]) or (number, "")
        return Cause(number, f"HTTP {status[1]} {code}".strip() + (f": {meaning}" if meaning else ""))
    host = re.search(r"https?://(?:[^/@\s]*@)?([\w.:\[\]-]+)", text)
    for pattern, words in _NETWORK.items():
        if re.search(pattern, re.sub(r"https?://\S+", "", text), re.IGNORECASE):
            return Cause(number, words.format(host[1] if host else "the server"))
    return Cause(number, _unusable(host[1] if host else "the store") if number == errno.EIO else os.strerror(number))


def _unusable(host: str) -> str:
    return f"{host} gave no answer that could be read; is the endpoint right?"
