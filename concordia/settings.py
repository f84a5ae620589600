"""The CONCORDIA_* variables. Flags, help and error messages all derive from `Settings`."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from concordia.errors import SessionError
from concordia.memory import get_available_memory

PREFIX = "CONCORDIA_"
SUPERVISOR_VARIABLE = "CONCORDIA_SUPERVISOR"  # how concordia-run tells the shim where it listens
ADAPTERS_VARIABLE = "CONCORDIA_ADAPTERS"  # and the directory of the serving engines' adapters
CONTROL_VARIABLE = "CONCORDIA_CONTROL"  # the control socket, for those adapters
KV_PARITY_VARIABLE = "CONCORDIA_KV_PARITY_BYTES"  # and `kv_parity`, parsed
ATTEMPT_VARIABLE = "CONCORDIA_ATTEMPT"  # "RUN_ID:N", where each restart increments N
INTERNAL_VARIABLES = (  # each describes one run, so a nested run must not inherit it
    SUPERVISOR_VARIABLE,
    ADAPTERS_VARIABLE,
    CONTROL_VARIABLE,
    KV_PARITY_VARIABLE,
    ATTEMPT_VARIABLE,
)
FSYNC_POLICIES = ("always", "everysec", "no")
_DISABLED_VALUES = ("0", "false", "no", "none", "off")

_MAX_VALUE_LENGTH = 4096
_MAX_UNITLESS_FRACTION = 0.25  # "0.5" could be a half or 0.5%; "0.01" can only be a fraction
_SECONDS = {
    unit: scale
    for scale, units in {
        1e-6: ("us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"),
        1e-3: ("ms", "msec", "millisecond", "milliseconds"),
        1: ("", "s", "sec", "secs", "second", "seconds"),
        60: ("m", "min", "mins", "minute", "minutes"),
        3600: ("h", "hour", "hours"),
    }.items()
    for unit in units
}
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in {"": 1024, "i": 1024, "ib": 1024, "b": 1000}.items()
}


class SettingError(ValueError):
    """A setting cannot be used. The message names the variable or flag."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class AddressRange(NamedTuple):
    host: str
    ports: range

    def __str__(self) -> str:
        suffix = f"-{self.ports[-1]}" if len(self.ports) > 1 else ""
        return f"{Address(self.host, self.ports[0])}{suffix}"


class RestartPolicy(NamedTuple):
    limit: int | None  # None for no limit
    window_seconds: float | None = None  # None if `limit` is for the whole run


def _parse_quantity(text: str, units: Mapping[str, float], expected: str) -> tuple[float, str]:
    """A positive number times its unit, and the unit as written."""
    if "," in text:
        raise ValueError("a comma is ambiguous: use a decimal point and no thousands separators")
    match = re.fullmatch(r"\+?((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(\D*)", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected {expected}")
    value = float(match[1]) * units[match[2]]
    if value == 0:
        raise ValueError("it must be more than zero")
    if value >= 2**63:
        raise ValueError("it is too large")
    return value, match[2]


def _parse_fraction(text: str) -> float:
    percent, unit = _parse_quantity(
        text, {"": 100, "%": 1, "percent": 1}, "a percentage such as 1%"
    )
    if not unit and percent > 100 * _MAX_UNITLESS_FRACTION:
        raise ValueError(f"it could be a fraction or a percentage: add a % sign, as in {text}%")
    if percent > 100:
        raise ValueError("it cannot be more than 100%")
    return percent / 100


def _parse_duration(text: str) -> float | None:
    if text.lower() in ("auto", "adaptive"):
        return None
    return _parse_quantity(text, _SECONDS, "a time such as 50ms or 2s, or adaptive")[0]


def _parse_timeout(text: str) -> float | None:
    return None if text.lower() in ("0", "none", "off", "never") else _parse_duration(text)


def _parse_size(text: str) -> int:
    size, unit = _parse_quantity(text, _BYTES, "a size such as 512MiB or 2g")
    if not unit and size < 2**20:
        raise ValueError(f"a bare number counts bytes: add a unit, as in {text}GiB")
    if size < 1:
        raise ValueError("it must be at least one byte")
    return round(size)


def _parse_optional_size(text: str) -> int:
    return 0 if text.lower() in _DISABLED_VALUES else _parse_size(text)


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"\+?\d+(_\d+)*", text):
        raise ValueError("expected a whole number, such as 3")
    return int(text)


def _parse_boolean(text: str) -> bool:
    if text.lower() in ("1", "true", "t", "yes", "y", "on"):
        return True
    if text.lower() in ("0", "false", "f", "no", "n", "off"):
        return False
    raise ValueError("expected true or false")


def _parse_fsync_policy(text: str) -> str:
    if text.lower() not in FSYNC_POLICIES:
        raise ValueError("expected always, everysec or no")
    return text.lower()


def _parse_hook_level(text: str) -> str:
    if text.lower() in ("0", "false", "no", "none"):
        return "off"
    if text.lower() not in ("off", "entry", "all"):
        raise ValueError("expected off, entry or all")
    return text.lower()


def _parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:\w+://)?(?:\[([^]\s]+)]|([^:/\s]+)) ?: ?(\d+)/?", text)
    if not match:
        raise ValueError("expected a host and a port, such as node0:29400 or [::1]:29400")
    if not 0 < int(match[3]) < 2**16:
        raise ValueError("a port is between 1 and 65535")
    return Address(match[1] or match[2], int(match[3]))


def _parse_restart_policy(text: str) -> RestartPolicy | None:
    if text.lower() in ("always", "unlimited"):
        return RestartPolicy(None)
    if text.lower() in ("false", "no", "none", "never", "off"):
        return None
    match = re.fullmatch(r"(\+?\d[\d_]*)\s*(?:(?:/|per\s)\s*(.+))?", text.lower())
    if not match:
        raise ValueError("expected a whole number such as 3, a rate such as 3/10min, or always")
    window_seconds = None
    if window := match[2]:
        window = f"1{window}" if window in _SECONDS else window
        window_seconds, _ = _parse_quantity(window, _SECONDS, "a time such as 10min after the /")
    limit = _parse_count(match[1])
    return RestartPolicy(limit, window_seconds) if limit else None


def _parse_address_range(text: str) -> AddressRange | None:
    if text.lower() in _DISABLED_VALUES:
        return None
    match = re.fullmatch(r"(.*\d) ?[-\N{EN DASH}] ?(\d+)", text)
    host, port = _parse_listening_address(match[1] if match else text)
    last_port = int(match[2]) if match else port
    if not port <= last_port < 2**16:
        raise ValueError(f"the last port must be between {port} and 65535")
    return AddressRange(host, range(port, last_port + 1))


def _parse_listening_address(text: str) -> Address:
    if bare := re.fullmatch(r":? ?\+?(\d+)", text):
        return _parse_address(f"127.0.0.1:{bare[1]}")
    if ":" not in text:
        raise ValueError("expected a port, or a host and a port, such as 9464 or 0.0.0.0:9464")
    host, port = _parse_address(text.rstrip("/").removesuffix("/metrics"))
    return Address("0.0.0.0" if host == "*" else host, port)  # glibc would make * the loopback


def _parse_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on "~name")


def _parse_optional_path(text: str) -> Path | None:
    return None if text.lower() in ("none", "off") else _parse_path(text)


def _get_incident_directory() -> Path | None:
    """None for a user with no home."""
    bases = _parse_path(os.environ.get("XDG_STATE_HOME", "")), _parse_path("~/.local/state")
    return next((base / "concordia/incidents" for base in bases if base.is_absolute()), None)


def _declare(parse: Callable[[str], Any], form: str, default: str, purpose: str) -> dict[str, Any]:
    return {"parse": parse, "form": form, "default": default, "purpose": purpose}


@dataclass(frozen=True)
class Settings:
    """Shares are fractions, times are seconds and sizes are bytes."""

    max_overhead: float = field(
        default=0.01,
        metadata=_declare(
            _parse_fraction, "PERCENT", "1%", "share of the run that checkpoints may take"
        ),
    )
    strict_overhead: bool = field(
        default=False,
        metadata=_declare(
            _parse_boolean, "", "false", "leave gaps open instead of exceeding that share"
        ),
    )
    interval: float | None = field(
        default=None,
        metadata=_declare(_parse_duration, "TIME", "adaptive", "a fixed time between checkpoints"),
    )
    log_budget: int = field(
        default_factory=lambda: get_available_memory() // 2,
        metadata=_declare(
            _parse_size, "SIZE", "half of what is available", "host memory for logs and journals"
        ),
    )
    standby: bool = field(
        default=True,
        metadata=_declare(
            _parse_boolean, "", "true", "keep a second driver instance ready to take over"
        ),
    )
    unload_drivers: bool = field(
        default=True,
        metadata=_declare(_parse_boolean, "", "true", "release dead driver instances"),
    )
    hang_timeout: float | None = field(
        default=None,
        metadata=_declare(
            _parse_timeout, "TIME", "none", "end queued work that takes longer, and recover"
        ),
    )
    hooks: str = field(
        default="off",
        metadata=_declare(
            _parse_hook_level, "LEVEL", "off", "where kernels get hooks: off, entry or all"
        ),
    )
    max_recoveries: int = field(
        default=30,
        metadata=_declare(_parse_count, "N", "30", "the most faults in a minute to recover from"),
    )
    spare_device: int | None = field(
        default=None,
        metadata=_declare(
            _parse_count, "N", "none", "a GPU to move to when one is lost or has ECC errors"
        ),
    )
    nvls: bool = field(
        default=False,
        metadata=_declare(_parse_boolean, "", "false", "protect NCCL jobs that use NVLS"),
    )
    kv_parity: int = field(
        default=0,
        metadata=_declare(
            _parse_optional_size, "SIZE", "none", "host memory for tensor-parallel vLLM's KV parity"
        ),
    )
    rendezvous: Address | None = field(
        default=None,
        metadata=_declare(
            _parse_address, "HOST:PORT", "none", "where the nodes of an NCCL job meet"
        ),
    )
    events: Path | None = field(
        default=None,
        metadata=_declare(_parse_path, "FILE", "none", "append events to this file as JSON lines"),
    )
    incident_dir: Path | None = field(
        default_factory=_get_incident_directory,
        metadata=_declare(
            _parse_optional_path,
            "DIR",
            "~/.local/state/concordia/incidents",
            "where incident reports go, or none",
        ),
    )
    metrics: AddressRange | None = field(
        default=None,
        metadata=_declare(
            _parse_address_range,
            "[HOST:]PORT[-PORT]",
            "none",
            "serve metrics and health checks over HTTP",
        ),
    )
    quiet: bool = field(
        default=False,
        metadata=_declare(_parse_boolean, "", "false", "do not report events on stderr"),
    )
    state_dir: Path | None = field(
        default=None,
        metadata=_declare(_parse_path, "DIR", "none", "where a program's named state is kept"),
    )
    state_budget: int | None = field(
        default=None,
        metadata=_declare(_parse_size, "SIZE", "half of what is free", "storage for named state"),
    )
    fsync: str = field(
        default="everysec",
        metadata=_declare(
            _parse_fsync_policy, "POLICY", "everysec", "when named state is synced to its disk"
        ),
    )
    restart: RestartPolicy | None = field(
        default=None,
        metadata=_declare(
            _parse_restart_policy,
            "N[/TIME]|always",
            "0",
            "start a failed command again, up to N times in all or within TIME",
        ),
    )

    @classmethod
    def load(
        cls,
        environ: Mapping[str, str],
        flags: Mapping[str, str | bool | None] | None = None,
        spelling: Callable[["Declaration"], str] = lambda setting: setting.flag,
    ) -> "Settings":
        """Read the variables. `flags`, by field name, override them.

        An empty value is unset, and so is the word or phrase that describes the default.
        """
        values = {}
        for setting in DECLARED:
            flag = (flags or {}).get(setting.name)
            source = setting.variable if flag is None else spelling(setting)
            text = _unquote(environ.get(setting.variable, "") if flag is None else str(flag))
            if len(text) > _MAX_VALUE_LENGTH:
                raise SettingError(f"{source} is longer than {_MAX_VALUE_LENGTH} characters")
            if text and text.lower() != setting.default:
                try:
                    values[setting.name] = setting.parse(text)
                except ValueError as error:
                    raise SettingError(f"{source}={text!r}: {error}") from None
        return cls(**values)

    @classmethod
    def for_state(cls, fsync: str | None = None, budget: int | str | None = None) -> "Settings":
        """The variables, overridden by a library's arguments, which its errors then name."""
        size = f"{budget}b" if isinstance(budget, int) else budget
        given = {"fsync": fsync, "state_budget": size}
        return cls.load(os.environ, given, lambda setting: setting.name.removeprefix("state_"))


class Declaration(NamedTuple):
    name: str
    parse: Callable[[str], Any]
    form: str  # the value's name in help; empty for a switch
    default: str
    purpose: str

    @property
    def variable(self) -> str:
        return PREFIX + self.name.upper()

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


DECLARED = tuple(Declaration(each.name, **each.metadata) for each in fields(Settings))


def _unquote(text: str) -> str:
    """Drop the spaces, carriage return and quotes that env files leave around a value."""
    text = text.strip()
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1].strip() if quoted else text


def check_unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """A warning for each variable that looks like one of ours and is not."""
    known = [setting.variable for setting in DECLARED]
    warnings = []
    for name in sorted(environ.keys() - {*known, *INTERNAL_VARIABLES}):
        normalized_name = name.lstrip(" \ufeff").upper()
        if normalized_name.startswith(PREFIX):
            import difflib  # kept off the start-up path

            stems = [variable.removeprefix(PREFIX) for variable in known]
            (nearest,) = difflib.get_close_matches(
                normalized_name[len(PREFIX) :], stems, n=1, cutoff=0
            )
            warnings.append(f"ignoring unknown {name!r}; the nearest setting is {PREFIX}{nearest}")
    return warnings


def resolve_state_path(state_dir: str | os.PathLike[str] | None, settings: Settings) -> Path:
    if state_dir is not None and not os.fspath(state_dir):
        raise ValueError("state_dir is empty")
    path = settings.state_dir if state_dir is None else Path(state_dir).expanduser()
    if path is None:
        raise SessionError(
            "no state directory: pass one, set CONCORDIA_STATE_DIR, or run under concordia-run"
        )
    return path.absolute()
