import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from concordia.memory import get_available_memory
from concordia.settings import DECLARED, SettingError, Settings, check_unknown_variables
from tests.support.toolkit import seeded

GIB = 2**30


def load_setting(name, text):
    return getattr(Settings.load({f"CONCORDIA_{name.upper()}": text}), name)


def test_defaults():
    settings = Settings.load({})
    assert settings == Settings(log_budget=settings.log_budget)
    assert (settings.max_overhead, settings.standby, settings.interval) == (0.01, True, None)
    assert settings.log_budget == pytest.approx(get_available_memory() / 2, rel=0.5)


@pytest.mark.parametrize("setting", DECLARED, ids=lambda setting: setting.name)
@pytest.mark.parametrize("transform", [str, str.upper, " '{}' ".format])
def test_every_setting_accepts_its_documented_default(setting, transform, monkeypatch):
    monkeypatch.setattr("concordia.settings.get_available_memory", lambda: 8 * GIB)
    text = transform(setting.default)
    assert Settings.load({setting.variable: text}) == Settings()
    assert Settings.load({setting.variable: "1"}, {setting.name: text}) == Settings()


@pytest.mark.parametrize(
    ("name", "value", "forms"),
    [
        ("max_overhead", 0.02, ["2%", " 2 % ", "2.0%", "0.02", ".02", "2e-2", "2 Percent"]),
        ("interval", 0.05, ["50ms", "50 MS", "0.05s", "0.05", "50000us", "50\u00a0ms", "'50ms'"]),
        ("interval", 120, ["2m", "2 min", "120 seconds"]),
        ("interval", None, ["adaptive", "AUTO", "", "  ", '""']),
        ("log_budget", 2 * GIB, [" 2GiB ", "2g", "2G", "2Gi", "2048m", "2147483648", '"2 gib"\r']),
        ("log_budget", 1_500_000_000, ["1.5GB", "1500 mb", "1_500_000_000"]),
        (
            "metrics",
            ("127.0.0.1", range(9464, 9465)),
            ["9464", ":9464", "'9464'\r", "127.0.0.1:9464"],
        ),
        ("metrics", ("localhost", range(9464, 9465)), ["http://localhost:9464/metrics"]),
        (
            "metrics",
            ("0.0.0.0", range(9464, 9465)),
            ["0.0.0.0:9464", "*:9464", "0.0.0.0:9464/metrics/"],
        ),
        (
            "metrics",
            ("127.0.0.1", range(9464, 9472)),
            ["9464-9471", "9464 - 9471", "9464\u20139471"],
        ),
        ("metrics", ("gpu-1", range(80, 82)), ["gpu-1:80-81"]),
        ("restart", (3, None), ["3", "+3", "'3'\r"]),
        ("restart", (3, 600), ["3/10min", "3 / 10 MIN", "3 per 10 minutes", "3/600"]),
        ("restart", (3, 3600), ["3/h", "3 per hour"]),
        ("restart", (None, None), ["always", "Always\r"]),
        ("restart", None, ["0", "no", "0/1h"]),
        ("kv_parity", 0, ["0", "Off", "false"]),
        ("incident_dir", None, ["none", "OFF"]),
        ("metrics", None, ["", "Off", "0"]),
        ("quiet", True, ["TRUE", "True", "1", "yes", "on", " Y\r"]),
        ("standby", False, ["FALSE", "0", "No", "off"]),
        ("events", Path("a b/Events.jsonl"), ["a b/Events.jsonl", '"a b/Events.jsonl"\r']),
        ("rendezvous", ("node0", 29400), ["node0:29400", "tcp://node0:29400/", "node0 : 29400\r"]),
        ("rendezvous", ("::1", 1), ["[::1]:1"]),
        ("events", Path.home() / "e", ["~/e"]),
        ("events", Path("none"), ["./none"]),
    ],
)
def test_values_mean_what_they_look_like(name, value, forms):
    expected = pytest.approx(value) if isinstance(value, float) else value
    assert [load_setting(name, form) for form in forms] == [expected] * len(forms)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("max_overhead", "1", "as in 1%"),
        ("max_overhead", "0.5", "as in 0.5%"),
        ("max_overhead", "0,5%", "decimal point"),
        ("max_overhead", "101%", "more than 100%"),
        ("max_overhead", "nan", "percentage"),
        ("interval", "0s", "more than zero"),
        ("interval", "-1s", "such as 50ms"),
        ("interval", "2GiB", "such as 50ms"),
        ("interval", "1e999", "too large"),
        ("metrics", "true", "expected a port"),
        ("metrics", "94640", "between 1 and 65535"),
        ("metrics", "9464-9000", "between 9464 and"),
        ("restart", "-1", "or always"),
        ("restart", "3/soon", "such as 10min"),
        ("log_budget", "16", "as in 16GiB"),
        ("log_budget", "0.1b", "one byte"),
        ("log_budget", "1,024M", "thousands"),
        ("rendezvous", "node0", "a host and a port"),
        ("rendezvous", "node0:65536", "between 1 and 65535"),
        ("standby", "maybe", "true or false"),
        pytest.param("interval", "1" * 100_000, "longer than", id="long"),
    ],
)
def test_a_bad_value_names_the_variable_and_the_cause(name, text, cause):
    with pytest.raises(SettingError, match=f"CONCORDIA_{name.upper()}.*{cause}"):
        load_setting(name, text)


@seeded(max_examples=200)
@given(
    st.sampled_from(["max_overhead", "interval", "log_budget"]),
    st.text("0123456789._e+-% msgib\u0663\u00b2", min_size=1, max_size=8).filter(str.strip),
)
def test_any_text_is_a_positive_quantity_or_a_named_error(name, text):
    try:
        assert 0 < load_setting(name, text) < 2**63
    except SettingError as error:
        assert name.upper() in str(error)


def test_flags_override_variables_and_are_named_in_errors():
    environ = {"CONCORDIA_INTERVAL": "nonsense", "CONCORDIA_QUIET": "1", "CONCORDIA_STANDBY": "0"}
    settings = Settings.load(environ, {"interval": "2s", "quiet": False, "standby": None})
    assert (settings.interval, settings.quiet, settings.standby) == (2, False, False)
    with pytest.raises(SettingError, match="--log-budget='lots'"):
        Settings.load({}, {"log_budget": "lots"})


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("CONCORDIA_OVERHEAD", "CONCORDIA_MAX_OVERHEAD"),
        ("CONCORDIA_EVENT", "CONCORDIA_EVENTS"),
        ("concordia_quiet", "CONCORDIA_QUIET"),
        ("\ufeffCONCORDIA_INTERVAL", "CONCORDIA_INTERVAL"),
    ],
)
def test_an_unknown_name_gets_the_nearest_real_one(typed, nearest):
    known = {"CONCORDIA_SUPERVISOR": "x", "CONCORDIA_QUIET": "1", "MY_CONCORDIA_THING": "1"}
    (warning,) = check_unknown_variables({typed: "1", **known})
    assert repr(typed) in warning
    assert warning.endswith(nearest)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max"}, 64 * GIB),
        (
            "0::/a/b",
            {
                "a/b/memory.max": "max",
                "a/memory.max": 8 * GIB,
                "a/memory.current": 7 * GIB,
                "a/memory.stat": f"anon 1\ninactive_file {2 * GIB}\nactive_file {GIB}\n",
            },
            4 * GIB,
        ),
        (
            "5:cpu:/\n4:memory:/docker/seen-only-by-the-host",
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": 3 * GIB,
                "memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {GIB}\n",
            },
            2 * GIB,
        ),
    ],
)
def test_available_memory_respects_the_tightest_cgroup(tmp_path, membership, files, expected):
    tree = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    tree |= {"proc/meminfo": f"MemAvailable:  {64 * 2**20} kB", "proc/self/cgroup": membership}
    for name, content in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert get_available_memory(tmp_path) == expected


def test_the_manual_lists_exactly_the_declared_settings():
    manual = (Path(__file__).parents[3] / "docs/commands.md").read_text().splitlines()
    assert [line for line in manual if re.match(r"\| `CONCORDIA_\w+`", line)] == [
        f"| `{each.variable}` | `{each.flag}` | {each.default} | {each.purpose} |"
        for each in DECLARED
    ]
