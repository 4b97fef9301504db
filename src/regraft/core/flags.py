"""Messages name the command line's flags. A Python caller reads keywords in their place."""

import re
import sys

_SWITCHES = "estimate|int8|overwrite|portable|probabilities|random|resume|scratch|validate|words"
_WITH_VALUE = (
    "batch-size|channels|classes|count|cut|data|device|draw|drop|encoder|epochs|every|false-alarms|group-column|head|"
    "host|image-column|images|label-column|labels|latency|masks|max-images|model|neighbours|normal|objective|on|out|"
    "part|port|projector|protocol|recall|recipe|scale|seed|seen|size|sort-into|task|test|time|unlabelled"
)
_COMMANDS = "cache|check|diagnose|distill|evaluate|export|fit|label|predict|pretrain|serve|study|suggest|update"
_IN_CLAUSE = r"(?:(?![.,:;]\s).)"
_FLAG_OR_KEPT = re.compile(
    rf"""
    `[^`]*` | (?<!\w)'.{{0,999}}?'(?!\w) | "[^"]*"                  # quoted text,
    | \bregraft\ (?:{_COMMANDS})\ {_IN_CLAUSE}*                     # shell commands
    | [/\\]{_IN_CLAUSE}*                                            # and paths stay as they are,
    | --{_IN_CLAUSE}{{0,255}}?\.(?i:jpe?g|png|webp|tiff?|bmp|heic)  # and so do the names of images
    | (?<![^\s(]) --(?P<name>{_SWITCHES}|{_WITH_VALUE}) (?![\w-]|\.\w)
      (?:\ (?P<value>
          (?<=--labels\ ) {_IN_CLAUSE}*?\.(?:csv|tsv|txt|jsonl?|parquet|xlsx)\b
          | (?:(?<=--task\ )|(?<=--cut\ )) (?!(?:and|cannot|is|or|out)\b) \w+
          | [\w/-]*\d(?:[\w/.-]*\w)?
      ))?
    """,
    re.VERBOSE,
)


def for_the_caller(message: str) -> str:
    """Return a message as it is if the command line is running, and otherwise with keywords."""
    return message if "regraft.cli" in sys.modules else with_keywords(message)


def with_keywords(message: str) -> str:
    """Return a message with Python's keywords in place of flags.

    >>> print(with_keywords("Add --overwrite or --task anomaly, or leave --sort-into out."))
    Add overwrite=True or task="anomaly", or leave sort_into= out.
    """
    return _FLAG_OR_KEPT.sub(_keyword, message)


def _keyword(match: re.Match[str]) -> str:
    name, value = match["name"], match["value"] or ""
    if name is None:
        return match[0]
    if name in _SWITCHES.split("|"):
        return match[0].replace(f"--{name}", f"{name}=True")
    is_text = value and not value.replace(".", "").isdecimal()
    return name.replace("-", "_") + (f'="{value}"' if is_text else f"={value}")
