import pytest

URL = "postgresql://a:hunter2@db/d"


@pytest.mark.parametrize(
    ("arguments", "status"),
    [([URL], 2), (["serve", URL], 2), (["get", "nodes", "-o", URL], 2), (["apply", "-f", URL], 1)],
)
def test_a_misplaced_url_is_quoted_without_its_password(cli, arguments, status):
    ran = cli(*arguments)
    assert ran.status == status
    assert "a:***@db" in ran.err
    assert "hunter2" not in ran.out + ran.err
