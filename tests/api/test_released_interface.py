"""A program written against a release keeps working: nothing recorded in `released/` is gone."""

from pathlib import Path

import pytest

from tests.support import interface
from tests.support.servers import server_thread

RELEASES = sorted(Path(__file__).with_name("released").glob("*.txt"))


@pytest.fixture(scope="module")
def facts():
    with server_thread({"model": Path(__file__).parents[2] / "checkpoints/format-1"}) as server:
        over_http = set(interface.http_facts(server.http))
    return {*interface.python_facts(), *interface.command_facts(), *over_http}


def test_every_released_name_argument_flag_route_and_field_is_still_there(facts):
    assert RELEASES
    for release in RELEASES:
        assert [x for x in release.read_text().splitlines() if x not in facts] == [], release.name
