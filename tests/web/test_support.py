"""What the page says where it cannot work."""

import pytest
from browser import PATIENCE, start_chromium
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait


def message_of(driver, url):
    driver.get(url)
    notice = driver.find_element(By.ID, "unsupported")
    message = WebDriverWait(driver, PATIENCE, 0.1).until(lambda _: notice.text)
    assert not driver.find_element(By.TAG_NAME, "main").is_displayed()
    return message


def test_a_browser_without_a_gpu(server):
    with start_chromium("--disable-gpu") as driver:
        assert "found no GPU" in message_of(driver, server.url)


@pytest.mark.parametrize(
    ("feature", "message"),
    [("Navigator.prototype.gpu", "has no WebGPU"), ("WebAssembly.Suspending", "lacks JavaScript")],
)
def test_a_missing_feature(chromium, server, feature, message):
    source = {"source": f"delete {feature}"}
    script = chromium.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", source)
    try:
        assert message in message_of(chromium, server.url)
    finally:
        chromium.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", script)
