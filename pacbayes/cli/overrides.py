"""Making Hydra's command line take ordinary text, and its errors fit on a line."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

TEXT_KEY = re.compile(
    r"\+*(data\.(root|\w*path|label|sheet)|model\.weights|prior\.statement|prior_cache"
    r"|logger\.\w+|hydra\.(run|sweep)\.dir|hydra\.sweeper\.storage)"
)


def quoted(argument: str, *, sweeping: bool) -> str:
    """Quote a path or a name, such as ``données (1).csv``, that Hydra's grammar would misread."""
    key, _, value = argument.partition("=")
    if not TEXT_KEY.fullmatch(key):
        return argument
    try:
        override = OverridesParser.create().parse_override(argument)
        sweeping = sweeping and not override.is_hydra_override()
        if sweeping if override.is_sweep_override() else not isinstance(override.value(), list):
            return argument
    except HydraException:
        pass
    return assignment(key, value)


def assignment(key: str, value: str) -> str:
    """The override that sets ``key`` to a text."""
    # Hydra reads backslashes as escapes only where they come before a quote.
    escaped = re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), value)
    return f"{key}='{escaped}'"


def one_line(error: BaseException) -> str:
    text = str(error).strip() or str(error.__cause__ or "").strip()
    if unknown := re.match(r"Could not override '([^']+)'\.\s+To append", text):
        return f"{unknown[1]} is not a setting. `pacbayes train --help` lists them."
    if plugin := re.search(
        r"Could not (?:find|load) 'hydra/\w+/(optuna|joblib|submitit|ray)", text
    ):
        extra = plugin[1]
        return f"Hydra's {extra} plugin is not installed. Run: pip install '.[{extra}]'"
    text = re.split(r"Config search path|See https|\n\s+full_key", text)[0]
    return " ".join(text.replace("\n\t", " ").split())
