"""The page's files as a server with a key sends them. test_browser.py runs them."""

import re
from posixpath import dirname, join, normpath


def test_the_page_and_all_that_it_loads_need_no_key_and_name_no_other_host(llama):
    paths = ["/"]
    for path in paths:
        response = llama.http.get(llama.url + path, headers={"authorization": None})
        assert response.status_code == 200, path
        policy = response.headers["content-security-policy"]
        sources = {word for rule in policy.split("; ") for word in rule.split()[1:]}
        assert "default-src 'none'" in policy and sources == {"'none'", "'self'", "'script'"}
        assert "://" not in response.text.replace("http://www.w3.org/2000/svg", "")
        names = re.findall(r'(?:href=|src=|from )"(.+?)"', response.text)
        paths += {normpath(join(dirname(path), name)) for name in names} - {*paths}
    assert {"/ui/style.css", "/ui/logprobs.js"} < {*paths}


def test_what_the_page_shows_needs_the_key(llama):
    for path in ("/ui/config", "/ui/other.js"):
        assert llama.http.get(llama.url + path, headers={"authorization": None}).status_code == 401
    config = llama.get("/ui/config").json()
    assert (config["model"], config["generates"], config["max_logprobs"]) == ("tiny", True, 20)
