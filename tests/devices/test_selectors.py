import subprocess
import sys

import pytest

from schedsvc.model.device import Attribute, Device
from schedsvc.placement.devices import selector_problem
from schedsvc.placement.devices.selectors import evaluate
from tests.devices.expressions import DEVICE, FACTS, MEMORY, OF_LIBRARIES

VERSION = f"{FACTS}.driverVersion"
DIGITS = list(range(10))


def doubling(seed, times):
    text = f"size(v{times}) > 0"
    for level in range(times, 0, -1):
        text = f"cel.bind(v{level}, {' + '.join([f'v{level - 1}'] * 8)}, {text})"
    return f"cel.bind(v0, {seed}, {text})"


@pytest.mark.parametrize(
    "expression",
    [
        *OF_LIBRARIES,
        'device.driver == "gpu.io"',
        f'{FACTS}.ecc && {FACTS}.index in [1, 3] && device.attributes["topo.io"].numa == 1',
        f'cel.bind(g, {FACTS}, g.model.lowerAscii().matches("^a100") && g["index"] < 4)',
        f'{FACTS}.model.split("-")[1] == "SXM" && {FACTS}.model.replace("-", "").size() == 7',
        f"{FACTS}.model in {[f'GPU-{n:036}' for n in range(200)] + ['A100-SXM']}",
        f"{[f'B{n}' for n in range(100)] + ['A1']}.exists(m, {FACTS}.model.startsWith(m))",
        f'{FACTS}.?missing.orValue(7) == 7 && {FACTS}.exists(name, name == "ecc")',
        "device.attributes.all(d, device.attributes[d].all(name, name.size() > 2))",
        f'{FACTS}.filter(name, name.startsWith("e")).map(name, name + "!") == ["ecc!"]',
        f'"%s/%d".format([{FACTS}.model, 1]) == "A100-SXM/1" && {{"a": 1}}.a == 1',
        '!has(device.attributes["other.io"].model) && !("other.io" in device.attributes)',
        '["other.io", "gpu.io"].exists_one(d, has(device.attributes[d].model))',
        'cel.bind(d, "other.io", !has(device.capacity[d].memory) && !(d in device.capacity))',
        "device.attributes.exists_one(d, has(device.capacity[d].memory))",
        'cel.bind(a, device.attributes, !has(a["a.io"].model) && a["gpu.io"].ecc)',
        'cel.bind(a, device.attributes, !("other.io" in a) || a["other.io"].ecc)',
        '!("other.io" in device.attributes) || device.attributes["other.io"].ecc',
        f'{MEMORY} == quantity("40960Mi") && {MEMORY}.isGreaterThan(quantity("42G"))',
        f'{MEMORY}.sub(1).compareTo(quantity("40Gi")) == -1 && {MEMORY}.isInteger()',
        'quantity("4300e-3").add(quantity("700m")).asInteger() == 5 && !isQuantity("1 Gi")',
        'quantity("1E").asApproximateFloat() == 1e18 && sign(quantity("-1n")) == -1',
        f'{VERSION}.isGreaterThan(semver("1.9.0")) && {VERSION}.isLessThan(semver("1.10.0"))',
        f'{VERSION}.isLessThan(semver("1.10.0-rc.10")) && {VERSION} == semver("1.10.0-rc.2")',
        f'{VERSION}.minor() == 10 && !isSemver("v1.2") && semver("v01.2", true).patch() == 0',
    ],
)
def test_a_selector_is_true_and_its_negation_false(expression):
    assert selector_problem(expression) is None
    assert evaluate(expression, "gpu.io", DEVICE) is True
    assert evaluate(f"!({expression})", "gpu.io", DEVICE) is False


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        (f"{FACTS}.missing == 1", "missing"),
        (f"{FACTS}.model", "not bool"),
        (f'{FACTS}.model.substring(3, 9) == ""', "out of range"),
        (f'{FACTS}.model.find("(") == ""', "missing )"),
        (f'{MEMORY} == quantity("lots")', "not a quantity"),
        (f'{MEMORY}.isLessThan(semver("1.0.0"))', "quantity is needed"),
        (f"{DIGITS}.all(a, {DIGITS}.all(b, {DIGITS}.all(c, {DIGITS}.all(d, true))))", "budget"),
    ],
)
def test_a_selector_that_fails_on_a_device_gives_its_error(expression, why):
    assert selector_problem(expression) is None
    assert why in evaluate(expression, "gpu.io", DEVICE)


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        ("device.driver ==", "Syntax error"),
        ("", "Syntax error"),
        ('device.drivr == "x"', "undeclared"),
        ("device.driver", "not bool"),
        (f"{MEMORY} > 5", "overload"),
        (f'{MEMORY} >= quantity("5Gi")', "overload"),
        ("lists.range(900000).distinct() == []", "cost limit"),
        (f"lists.range({FACTS}.index) == []", "cost limit"),
        ("(" * 500 + "true" + ")" * 500, "limit"),
        (doubling('"text"', 12), "cost limit"),
        (doubling("[1]", 12), "cost limit"),
        ("device.driver" + '.replace("", device.driver)' * 6 + '== ""', "cost limit"),
        ("".join(f"{DIGITS}.all(x{n}, " for n in range(8)) + "true" + ")" * 8, "cost limit"),
    ],
)
def test_a_bad_selector_does_not_compile(expression, why):
    assert why in selector_problem(expression)


def test_the_cost_limit_counts_the_size_of_the_device():
    expression = f'cel.bind(m, {FACTS}.model, m.replace("", m).replace("", m) != "")'
    assert evaluate(expression, "gpu.io", DEVICE) is True
    wordy = Device("g0", attributes=(Attribute("model", "x" * 4000),))
    assert "cost limit" in evaluate(expression, "gpu.io", wordy)


def test_the_runtime_is_not_loaded_until_a_selector_needs_it():
    code = "import sys, schedsvc.placement.rules; sys.exit('cel_expr_python' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
