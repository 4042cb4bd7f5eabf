import pytest

NAMES = ["Mail", "jobs.high", "jobs.low", "reports", "video"]


@pytest.fixture(autouse=True)
def queues(api):
    for name in reversed(NAMES):
        api.declare(name, x_max_length=len(name))


def names(rows):
    return [row["name"] for row in rows]


def test_without_a_page_it_is_the_whole_list_in_order(api):
    for query in ("", "/", "?page_size=2", "?name=jobs", "?sort=nothing"):
        assert names(api.get("queues/{v}" + query)) == NAMES


def test_a_short_answer_says_its_type_and_length(api):
    answer = api.request("GET", "queues/{v}/Mail")
    assert answer.headers["Content-Type"] == "application/json"
    assert int(answer.headers["Content-Length"]) == len(answer.data)


def test_pages(api):
    page = api.get("queues/{v}?page=3&page_size=2")
    assert names(page.pop("items")) == ["video"]
    counts = {"total_count": 5, "filtered_count": 5, "item_count": 1}
    assert page == {"page": 3, "page_size": 2, "page_count": 3, **counts}
    assert api.get("queues/{v}?page=1")["page_size"] == 100
    for query, error in [
        ("page=4&page_size=2", "page_out_of_range"),
        ("page=0", "invalid_pagination_parameters"),
        ("page=1&page_size=501", "invalid_pagination_parameters"),
        ("page=first", "bad_request"),
    ]:
        assert api.request("GET", "queues/{v}?" + query).error[:2] == (400, error)


def test_a_name_filters_whatever_its_case(api):
    for query, expected in [
        ("name=JOBS", NAMES[1:3]),
        ("name=s.", NAMES[1:3]),
        ("name=%5E(mail%7Cvid.*)%24&use_regex=true", ["Mail", "video"]),
        ("name=%5Email&use_regex=false", []),
        ("name=&use_regex=true", NAMES),
    ]:
        page = api.get("queues/{v}?page=1&" + query)
        assert names(page["items"]) == expected
        assert (page["filtered_count"], page["total_count"]) == (len(expected), 5)
        assert page["page_count"] == (1 if expected else 0)


def test_sorting(api):
    assert names(api.get("queues/{v}?sort=name&sort_reverse=true")) == NAMES[::-1]
    by_length = api.get("queues/{v}?sort=arguments.x-max-length&page=1&page_size=3")
    assert names(by_length["items"]) == ["Mail", "video", "reports"]


def test_columns(api, eventually):
    def shown():
        return [
            api.get("queues/{v}" + query)[0],
            api.get("queues/{v}" + query + "&page=1")["items"][0],
            api.get("queues/{v}/Mail" + query),
        ]

    query = "?columns=name,messages_details.rate,nothing"
    eventually(lambda: shown() == [{"name": "Mail", "messages_details": {"rate": 0}}] * 3)


@pytest.mark.parametrize("kind", ["memory"])
def test_a_costly_or_broken_pattern_is_refused(api):
    api.declare("a" * 200 + "!")
    for pattern, reason in [
        ("(", "not a regular expression"),
        ("(a{9999}){9999}", "not a regular expression"),
        ("(" * 40 + "a" + "%2B)" * 40, "not a regular expression"),
        ("^(a|aa)%2B$", "takes too long"),
    ]:
        answer = api.request("GET", "queues/{v}?page=1&use_regex=true&name=" + pattern)
        assert answer.status == 400 and reason in answer.json["reason"]
