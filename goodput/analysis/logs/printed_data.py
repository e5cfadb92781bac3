"""Tell the data that a job prints from the job's own words. Pure.

Samples, prompts and the output of a model's tools can hold anything: tracebacks, exit codes, or the word `finished`.
"""

import re

_ENCLOSING = "tool_response|tool_result|tool_call|observation|interpreter|output|result|information|think|answer|code"
_TAG = re.compile(rf"<(/?)({_ENCLOSING})>|<\|im_(start|end)\|>|```(output)?")
_LONGEST_SAMPLE = 64 << 10
# A sample that was cut short has no closing tag, and the job's own words may come before the next sample's.
_NEVER_DATA = re.compile(r"\[rank\d+\]: ?(?:Traceback|\[E)|\(exitcode: |srun: error|slurmstepd")

_FIELD = (
    r"(?:(?:decoded|generated|model|sample|raw|tool)[ _])?"
    r"(?:prompt|response|completion|generation|question|answer|solution|ground_truth|observation|instruction"
    r"|text|content|input|output|label|sample|example|chosen|rejected|prediction|reference)s?"
)
_LABELLED = re.compile(
    rf"(?:^|[\]|-] |\bINFO\b\S* )\s*(?:\[{_FIELD}\]|{_FIELD}(?: #?\d+)?:)"  # `[prompt] ...`, `Sample 3: ...`
    rf"|[{{,] ?['\"]{_FIELD}['\"]: ?[\['\"]"  # a dict, or JSON
    r"|<\|im_start\|>|<\|start_header_id\|>|\[INST\]"
    r"|^\++ (?:echo|grep|printf|trap|python|torchrun|srun)",  # a command that `set -x` shows
    re.IGNORECASE,
)
_LOGGED_AS_ERROR = re.compile(r"\b(?:ERROR|CRITICAL|FATAL)\b|^[\w.]*(?:Error|Exception)\b|^\[?[EF]\d{3,4} ")
_HEAD = 200


def without_samples(text: str) -> str:
    """Empty what stands between a pair of tags such as `<tool_response>`. The lines keep their numbers."""
    if "</" not in text and "<|im_end" not in text and "```output" not in text:
        return text
    pieces = []
    kept_from = 0
    for start, end in _samples(text):
        breaks = text.count("\n", start, end) - text.count("\n\r", start, end)
        pieces += [text[kept_from:start], "\n" * breaks]
        kept_from = end
    return "".join([*pieces, text[kept_from:]])


def is_data(text: str) -> bool:
    """True if a line, without its prefixes, is labelled as a sample or a field of one."""
    return bool(_LABELLED.search(text, 0, _HEAD)) and not _LOGGED_AS_ERROR.search(text, 0, _HEAD)


def _samples(text: str) -> list[tuple[int, int]]:
    """The outermost spans between an opening tag and the next closing one of its name."""
    spans: list[tuple[int, int]] = []
    opened: dict[str, int] = {}
    for tag in _TAG.finditer(text):
        slash, name, turn, fenced = tag.groups()
        key = name or ("turn" if turn else "fence")
        if (name and not slash) or turn == "start" or fenced:
            opened[key] = tag.end()
            continue
        start = opened.pop(key, None)
        if start is None or tag.start() - start > _LONGEST_SAMPLE or _NEVER_DATA.search(text, start, tag.start()):
            continue
        while spans and spans[-1][1] > start:
            start = min(start, spans.pop()[0])
        spans.append((start, tag.start()))
    return spans
