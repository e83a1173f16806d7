import pickle
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_assets.cdc.sources.settings import Settings
from lakehouse_assets.clients.address import parse
from storage_core import InvalidInput, LakehouseError


@pytest.mark.parametrize(
    ("url", "shown", "user", "password", "options"),
    [
        ("postgres://me:p@ss/w#1@db:5433/shop", "postgresql://db:5433/shop", "me", "p@ss/w#1", {}),
        ("postgresql://me:p%40ss%2Fw%231@db/shop", "postgresql://db/shop", "me", "p@ss/w#1", {}),
        ("postgresql://me:why?@[::1]:1/my%20db", "postgresql://[::1]:1/my db", "me", "why?", {}),
        ("postgresql://me@azure:100%@db/shop/", "postgresql://db/shop", "me@azure", "100%", {}),
        (' "MySQL+PyMySQL://me@db/shop"\r\n', "mysql://db/shop", "me", None, {}),
        ("jdbc:mysql://db/shop?user=me&password=a+b@c#", "mysql://db/shop", "me", "a+b@c#", {}),
        ("mongodb+srv://me:@db/?tls=true", "mongodb+srv://db/", "me", "", {"tls": "true"}),
        ("kafka://a:1,b:2/t?sasl.username=a@b", "kafka://a:1,b:2/t", None, None, {"sasl.username": "a@b"}),
    ],
)
def test_urls_as_people_write_them(url, shown, user, password, options):
    address = pickle.loads(pickle.dumps(parse(url)))
    assert (str(address), address.user, address.password, address.options) == (shown, user, password, options)


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_any_escaped_password_arrives_and_is_scrubbed(password):
    address = parse(f"mysql://me:{quote(password, safe='')}@db/shop")
    assert (address.password, repr(address)) == (password, "mysql://db/shop")
    assert address.scrub(password) == address.scrub(quote(password, safe="")) == "***"


@given(st.text("@/#?&=:%,[]a1", max_size=8))
def test_a_pasted_password_is_never_shown(middle):
    try:
        shown = repr(parse(f"mysql://me:Zz{middle}Zz@db/shop"))
    except LakehouseError as error:
        shown = str(error)
    assert "Zz" not in shown


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("mysql://me:hunter2/shop", "not of the form"),
        ("mysql://me:hunter2@db:99999/shop", "not of the form"),
        ("mysql://me:a@b?hunter2=x@db/shop", "%3F"),
        ("mysql://db/shop?a=hunter2&a=2", "twice"),
        ("mysql:/me:hunter2@db/shop", "neither a path nor a URL"),
        ("host=db password=hunter2", "neither a path nor a URL"),
        ("oracle://me:hunter2@db/shop", "oracle:// is not supported"),
        ("s3://key:a/hunter2@bucket/x", "not in its URL"),
        ("s3://bucket/x?key=a&secret=hunter2", "not in its URL"),
        ("postgresql://db/shop&password=hunter2", "not of the form"),
        ("jdbc:mysql://db/shop;password=hunter2", "not of the form"),
        ("kafka://broker/t sasl.password=hunter2", "not of the form"),
        ("mysql://db/" + "x" * 70_000, "at most"),
        (" ", "empty"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_sources_are_refused_without_their_secrets(source, reason):
    with pytest.raises(LakehouseError, match=reason) as caught:
        parse(source)
    assert "hunter2" not in str(caught.value)


def test_options_overrule_the_url_and_unknown_ones_are_refused():
    given = {"password": "new", "sasl.password": "sesame", "sslmod": "require"}
    address = parse("kafka://me:old@broker/t?sasl.password=x", given)
    assert address.scrub("new sesame require") == "*** *** require"
    with pytest.raises(InvalidInput, match="Did you mean 'sslmode'"):
        address.only(["sasl.password", "sslmode"])


@pytest.mark.parametrize("scheme", ["mysql", "mongodb"])
def test_a_limit_on_retained_log_is_refused_where_nothing_is_retained(scheme):
    with pytest.raises(InvalidInput, match="Leave out the option 'max_retained'"):
        Settings.of(parse(f"{scheme}://127.0.0.1/shop?max_retained=1gb", None))
