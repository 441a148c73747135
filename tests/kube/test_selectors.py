"""Our CEL against what a real API server accepts."""

import random

from schedsvc.placement.devices import selector_problem
from schedsvc_tools.control_plane import RequestError
from tests.devices.expressions import FACTS, MEMORY, MODEL, OF_LIBRARIES
from tests.kube.objects import selectors

FORMS = {
    "bool": [
        "({bool} && {bool})",
        "({number} < {number})",
        "({text} >= {text})",
        "{text}.matches('^a')",
        "({text} in {list})",
        "{list}.isSorted()",
        "{list}.exists(at, each, each == {text})",
        "sets.intersects({list}, {list})",
        "{amount}.isLessThan({amount})",
        "({amount} > {amount})",
        "isIP({text})",
        "format.uuid().validate({text}).hasValue()",
        "{text}.noSuchMethod()",
    ],
    "number": ["size({text})", "{list}.indexOf({text})", "{amount}.asApproximateFloat()", "2u"],
    "text": [
        "{text}.substring(1)",
        "{text}.find('[a-z]')",
        "{list}.max()",
        "url({text}).getHost()",
        "{text}.upperAscii()",
        f"{FACTS}.?other.orValue({{text}})",
    ],
    "list": ["[{text}, {text}]", "{text}.findAll('a', 2)", "{list}.sort()"],
    "amount": ["quantity({text})", "{amount}.add(1)"],
}
LEAVES = {
    "bool": [f"has({MODEL})"],
    "number": ["1", "1.5", f"{FACTS}.index"],
    "text": ["'a'", "device.driver", MODEL],
    "list": ["['a']"],
    "amount": [MEMORY],
}


def expression(rng, kind, depth):
    if not depth:
        return rng.choice(LEAVES[kind])
    parts = {each: expression(rng, each, rng.randrange(depth)) for each in FORMS}
    return rng.choice(FORMS[kind]).format(**parts)


def refusal(plane, text):
    body = {"metadata": {"name": "x"}, "spec": {"selectors": selectors(text)}}
    try:
        plane.api.call("POST", "/apis/resource.k8s.io/v1/deviceclasses?dryRun=All", body)
    except RequestError as error:
        return str(error)
    return None


def test_a_selector_compiles_if_the_api_server_accepts_it(plane):
    rng = random.Random(0)
    texts = {*OF_LIBRARIES, *(expression(rng, "bool", 3) for _ in range(300))}
    refusals = {text: refusal(plane, text) for text in sorted(texts)}
    accepted = [text for text, why in refusals.items() if why is None]
    assert len(accepted) > 100
    assert {text: why for text in accepted if (why := selector_problem(text))} == {}
    unknown = [text for text in refusals if "noSuchMethod" in text]
    assert unknown
    assert all(refusals[text] and selector_problem(text) for text in unknown)
