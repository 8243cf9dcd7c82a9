"""The chat page of `packdot serve`."""

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait
from serving import ANSWER, Server, write_scripted_folder

MARKUP = "<img src=x onerror=document.title=1>"


@pytest.fixture
def page(packdot, chromium, tmp_path):
    with Server(packdot, write_scripted_folder(tmp_path / "tiny"), "--api-key", "k") as server:
        chromium.get(server.url)
        yield lambda selector: chromium.find_elements(By.CSS_SELECTOR, selector)


def test_it_asks_for_the_key_and_shows_text_as_text(chromium, page):
    def wait(condition):
        WebDriverWait(chromium, 30).until(lambda _: condition())

    (key,), (prompt,), (status,) = page("#key"), page("#prompt"), page("#status")
    wait(key.is_displayed)
    prompt.send_keys(MARKUP, Keys.ENTER)
    wait(lambda: prompt.get_property("value") == MARKUP and "API key" in status.text)
    key.send_keys("k", Keys.TAB)
    wait(lambda: page("#model")[0].text == "tiny")

    prompt.send_keys(Keys.ENTER)
    wait(lambda: "2 out" in status.text and page("#send")[0].text == "Send")
    first = int(status.text.split()[0])
    prompt.send_keys("More", Keys.ENTER)
    wait(lambda: "2 out" in status.text and len(page(".assistant")) == 2)
    assert int(status.text.split()[0]) > first
    assert [each.text for each in page(".user, .assistant")] == [MARKUP, ANSWER, "More", ANSWER]
    assert not page("#log img, #log b")
    assert chromium.title == "packdot"
    page("#clear")[0].click()
    assert not page("#log p")
