"""Put a digest in the place of a value that may be a secret, so that only a change of it shows. Pure."""

import hashlib
import os
import re
from collections.abc import Sequence

_HIDDEN = re.compile(r"<hidden:[0-9a-f]{8}>")
# The name of a flag or a setting. `--tokenizer` and `--max-tokens` are no secrets.
_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|webhook|authorization|^-*(check.command|on.checkpoint)$"
    r"|(token|api.?key|access.?key|private.?key|(?<![a-z])(key|pass|pwd|pat|auth|dsn|cookie|signature))$",
    re.IGNORECASE,
)
# A setting within a word, as in `--token=X`, `wandb.key=X,seed=1` and `{"token": "X"}`.
_NAME_AND_SIGN = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*""")
_VALUE = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|.*""", re.DOTALL)
_SECRET_VALUES = re.compile(
    r"(?<=://)[^\s/]+(?=@)"  # a URL's user and password
    r"|(?<![\w-])(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v1_|AIza)(?=[\w-]*[A-Z0-9])[\w-]{20,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|\beyJ[\w-]+\.[\w-]+\.[\w-]+"  # a JSON Web Token
)
# A webhook's address is its secret, and a signed URL has one in its query.
_URL_TAIL = re.compile(r"""(https?://[^\s/?]+/|://[^\s?]*\?)([^\s"']+)""", re.IGNORECASE)


def hidden(value: str) -> str:
    """The digest that stands for a value. That of a digest is itself."""
    if is_hidden(value):
        return value
    return f"<hidden:{hashlib.blake2b(os.fsencode(value), digest_size=4).hexdigest()}>"


def is_hidden(value: str) -> bool:
    return _HIDDEN.fullmatch(value) is not None


def without_digests(text: str) -> str:
    """For comparing two commands whose secrets may have been renewed. A URL's path also says what is meant."""
    return re.sub(rf"(?<!/){_HIDDEN.pattern}|{_HIDDEN.pattern}(?=@)", "<hidden>", text)


def redact(words: Sequence[str]) -> list[str]:
    """A command line without what looks like a secret. Doing this twice changes nothing more."""
    return [
        hidden(word) if _takes_a_secret(before) and not word.startswith("--") else _redact_word(word)
        for before, word in zip(["", *words], words, strict=False)
    ]


def _takes_a_secret(word: str) -> bool:
    """It may lack dashes, as in the pairs of keys and values that some configurations take."""
    return re.fullmatch(r"[\w.-]+", word) is not None and _SECRET_NAME.search(word) is not None


def _redact_word(word: str) -> str:
    word = _SECRET_VALUES.sub(lambda found: hidden(found[0]), _redact_settings(word))
    return _URL_TAIL.sub(lambda found: found[1] + hidden(found[2]), word)


def _redact_settings(word: str) -> str:
    """A value without quotes may have any character in it, so it takes the rest of the word."""
    kept = ""
    done = 0
    for name in _NAME_AND_SIGN.finditer(word):
        if name.start() >= done and _SECRET_NAME.search(name[1]) and (value := _VALUE.match(word, name.end())):
            quote = value[0][:1] if value[0][:1] in "\"'" else ""
            kept += word[done : value.start()] + quote + hidden(value[0].strip(quote)) + quote
            done = value.end()
    return kept + word[done:]
