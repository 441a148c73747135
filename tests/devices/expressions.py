"""Selectors in all of Kubernetes' libraries that are true of `DEVICE`."""

from schedsvc.model.device import Attribute, Device

DEVICE = Device(
    "g0",
    attributes=(
        Attribute("driverVersion", "1.10.0-rc.2+build", is_version=True),
        Attribute("ecc", True),
        Attribute("index", 3),
        Attribute("model", "A100-SXM"),
        Attribute("topo.io/numa", 1),
    ),
    capacities=(("memory", 40 * 2**30),),
)
FACTS, MEMORY = 'device.attributes["gpu.io"]', 'device.capacity["gpu.io"].memory'
MODEL, SITE = f"{FACTS}.model", 'url("https://u@[::1]:80/a b?k=1&k=2")'

OF_LIBRARIES = [
    f'sets.contains(["B200", "A100-SXM"], [{MODEL}]) && !sets.intersects([1], [2])',
    "sets.equivalent([1, 1, 2], [2, 1])",
    f'["x", "A100-SXM"].indexOf({MODEL}) == 1 && [1, 2, 1].lastIndexOf(1) == 2',
    "[1, 2].isSorted() && [1, 2].sum() == 3 && [2.5, 1.5].min() == 1.5 && ['a', 'b'].max() == 'b'",
    "[3, 1, 3].distinct().sort() == [1, 3] && [[1], [2]].flatten().reverse().slice(0, 1) == [2]",
    "lists.range(3) == [0, 1, 2]",
    f'{MODEL}.find("[0-9]+") == "100" && {MODEL}.find("z") == ""',
    f'{MODEL}.findAll("[A-Z]") == ["A", "S", "X", "M"] && {MODEL}.findAll("0", 1) == ["0"]',
    f'{MODEL}.substring(5, 8) == "SXM" && {MODEL}.substring(8) == ""',
    f'{MODEL}.indexOf("SXM") == 5',
    '"abab".indexOf("a", 1) == 2 && "abab".lastIndexOf("ab", 1) == 0',
    f"{MEMORY}.asInteger() > 4e10 && {MEMORY}.asApproximateFloat() > 1000 && 1u <= 1",
    f"{FACTS}.index < 3.5",
    f'{FACTS}.exists(name, value, name == "index" && value == 3)',
    "[5, 6].all(at, n, n == at + 5) && [5, 6].transformList(at, n, n - at) == [5, 5]",
    "{'a': 1}.transformMap(k, v, v + 1) == {'a': 2}",
    "{'a': 'b'}.transformMapEntry(k, v, {v: k}) == {'b': 'a'}",
    'cel.bind(d, device, d.driver == "gpu.io") && device.?driver.orValue("") == "gpu.io"',
    "has(device.attributes) && !device.allowMultipleAllocations",
    f"format.dns1123Label().validate({MODEL}).hasValue()",
    f'!format.named("labelValue").value().validate(({MODEL})).hasValue()',
    '!format.named("no)").hasValue() && !format.date().validate("2024-02-29").hasValue()',
    f'{SITE}.getHost() == "[::1]:80" && {SITE}.getHostname() == "::1" && {SITE}.getPort() == "80"',
    f'{SITE}.getEscapedPath() == "/a%20b" && {SITE}.getQuery() == {{"k": ["1", "2"]}}',
    f'{SITE}.getScheme() == "https" && isURL("/path") && !isURL("../path")',
    'ip("::1").isLoopback() && ip("10.0.0.1").isGlobalUnicast() && ip("10.0.0.1").family() == 4',
    '!isIP("::ffff:1.2.3.4") && !ip.isCanonical("2001:DB8::1") && string(ip("::01")) == "::1"',
    'cidr("10.1.2.3/8").containsIP("10.9.9.9") && !cidr("10.0.0.0/9").containsCIDR("10.0.0.0/8")',
    'cidr("10.1.2.3/8").masked() == cidr("10.0.0.0/8") && !isCIDR("10.0.0.0")',
    'cidr("::1/64").prefixLength() == 64 && cidr("::1/64").ip() == ip("::1")',
]
