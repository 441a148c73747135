"""The manual's tables, held to the code."""

import dataclasses
import re
import shutil
import subprocess

import pytest

from schedsvc.core.options import EngineOptions
from schedsvc.model import limits
from schedsvc.server import admission, load_shedding, settings, transport
from schedsvc.server.credentials import Permissions, read_rights
from schedsvc.server.methods import is_read
from schedsvc.server.servicers import ServicerOptions
from schedsvc.server.settings import Settings, flag_of
from tests.docs.pages import blocks, rows, text_of
from tests.server.test_random_messages import every_rpc


def number(text):
    if power := re.fullmatch(r"2\^(\d+)", text):
        return 2 ** int(power[1])
    return int(text.removesuffix(" MiB").replace(",", "")) << (20 if "MiB" in text else 0)


def defaults(*, of_limits):
    return {
        flag_of(name): field.default
        for name, field in Settings.model_fields.items()
        if (field.json_schema_extra["group"] == "Limits") == of_limits
    }


def test_every_setting_is_listed_with_its_default():
    listed = {row[0]: row[1] for row in rows(text_of("settings.md")) if row[0].startswith("--")}
    assert listed == {flag: str(value or "") for flag, value in defaults(of_limits=False).items()}


def test_every_limit_is_listed_with_its_value():
    table = [row for row in rows(text_of("settings.md")) if len(row) == 4 and row[1][:1].isdigit()]
    fixed = {
        name: value
        for module in (limits, admission, load_shedding, settings, transport)
        for name, value in vars(module).items()
        if name.startswith("MAX_") and name != "MAX_SOCKET_PATH_BYTES"
    }
    assert {row[2]: number(row[1]) for row in table} == fixed | defaults(of_limits=True)


@pytest.mark.parametrize("options", [EngineOptions, ServicerOptions])
def test_settings_have_the_defaults_of_the_options_that_they_set(options):
    # The settings repeat them, because importing the engine would make `--help` slow.
    for field in dataclasses.fields(options):
        setting = Settings.model_fields.get(field.name)
        assert setting is None or setting.default in (None, field.default), field.name


def test_the_read_only_role_allows_just_what_the_page_says():
    (allowed,) = [row[1] for row in rows(text_of("security.md")) if row[0] == "role=read-only"]
    words = set(re.findall(r"\w+", allowed))
    for rpc in every_rpc():
        if rpc.full_name.startswith("schedsvc."):
            listed = rpc.name in words or rpc.name.startswith(("Get", "List"))
            assert is_read(rpc.name) == listed, rpc.name
            assert not (listed and "request_id" in rpc.input_type.fields_by_name), rpc.name


def test_the_pages_recipe_makes_a_valid_token_file(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl on PATH")
    recipe = blocks(text_of("security.md"), "sh")[0]
    subprocess.run(["sh", "-ec", recipe], cwd=tmp_path, check=True)
    rights = read_rights(tmp_path / "tokens", tokens=True)
    assert list(rights.values()) == [
        Permissions(),
        Permissions(read_only=True),
        Permissions(manager="batch"),
    ]
