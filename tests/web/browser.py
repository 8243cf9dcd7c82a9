"""A server for the built site, and the page as its user sees it."""

import base64
import functools
import http.server
import io
from pathlib import Path

import numpy as np
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

SITE = Path(__file__).parents[2] / "build-web/site"
PATIENCE = 400


class Site(http.server.ThreadingHTTPServer):
    """Serves on loopback. `mock` is JavaScript for each worker to run first."""

    mock = ""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/packdot/worker.js":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Type", "text/javascript")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(self.server.mock.encode() + (SITE / "packdot/worker.js").read_bytes())

        def log_message(self, *arguments):
            pass

    def __init__(self):
        assert (SITE / "packdot/core.wasm").is_file(), "`make site` has not been run"
        super().__init__(("127.0.0.1", 0), functools.partial(self.Handler, directory=SITE))
        self.url = f"http://127.0.0.1:{self.server_port}/"


def start_chromium(*flags):
    options = webdriver.ChromeOptions()
    # The sandbox does not start as root, and a container's /dev/shm is small.
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", *flags):
        options.add_argument(flag)
    options.add_argument("--disable-background-networking")
    # Given a driver, Selenium downloads nothing.
    driver = webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver"))
    driver.set_script_timeout(PATIENCE)
    return driver


class Panel:
    """The page, freshly opened at "chat" or "picture"."""

    def __init__(self, driver, url, name, device="webgpu", hub=""):
        self.driver, self.name = driver, name
        driver.get(f"{url}?device={device}" + (hub and f"&hub={hub}"))
        tab = driver.find_element(By.CSS_SELECTOR, f"[aria-controls={name}]")
        self.wait(tab.is_displayed)
        tab.click()
        driver.execute_script(
            """window.statuses = [];
            new MutationObserver((changes) => {
              for (const { addedNodes } of changes) statuses.push(addedNodes[0]?.data ?? "");
            }).observe(arguments[0], { childList: true });""",
            self.find(".status"),
        )

    def wait(self, condition):
        return WebDriverWait(self.driver, PATIENCE, 0.1).until(lambda _: condition())

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, f"#{self.name} {selector}")

    def texts(self, selector):
        found = self.driver.find_elements(By.CSS_SELECTOR, f"#{self.name} {selector}")
        return [element.get_property("textContent") for element in found]

    def text(self, selector):
        return self.texts(selector)[0]

    def statuses(self):
        """All that the status line has said."""
        return self.driver.execute_script("return statuses")

    def fill(self, **fields):
        for name, value in fields.items():
            field = self.find(f"[name={name}]")
            if field.tag_name == "select":
                Select(field).select_by_value(value)
            else:
                field.clear()
                field.send_keys(str(value))
            # The browser lists a folder in the background, after the driver has returned.
            if field.get_attribute("type") == "file":
                self.wait(functools.partial(field.get_property, "value"))

    def start(self, form, **fields):
        self.fill(**fields)
        self.find(f"{form} button:last-of-type").click()

    def finish(self):
        """Returns the error that is shown."""
        self.wait(lambda: not self.find("progress").is_displayed())
        return self.text(".error")

    def attempt(self, form, **fields):
        self.start(form, **fields)
        return self.finish()

    def load(self, **fields):
        assert self.attempt(".load", **fields) == ""

    def run(self, **fields):
        assert self.attempt(".run", **fields) == ""

    def picture(self):
        url = self.driver.execute_script("return arguments[0].toDataURL()", self.find("canvas"))
        with Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) as image:
            return np.asarray(image.convert("RGB"))

    def script(self, body, *arguments):
        """Runs an async function that sees the module as `packdot`, and the picked `files`."""
        return self.driver.execute_script(
            f"""return import("/packdot/packdot.js").then(async (packdot) => {{
              const inputs = document.querySelectorAll("#{self.name} [type=file]");
              const files = [...inputs].flatMap((input) => [...input.files]);
              {body}
            }});""",
            *arguments,
        )
