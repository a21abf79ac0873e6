"""Headless Chromium for tests, with no network access beyond 127.0.0.1."""

import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.chrome.service import Service

from support.commands import skip_or_fail_in_ci, wait_until

_CHROMIUM_FLAGS = (
    "--headless=new",
    "--no-sandbox",  # the sandbox cannot start as root or in most containers
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,900",
)


@contextmanager
def launch_chromium(download_directory=None):
    """Yield a WebDriver for headless Chromium that saves downloads to `download_directory`.

    Skips the test, or fails it in CI, if Chromium or its driver is not installed.
    """
    browser_path, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser_path and driver_path):
        skip_or_fail_in_ci("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    for flag in _CHROMIUM_FLAGS:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    if download_directory:
        options.add_experimental_option("prefs", {"download.default_directory": str(download_directory)})
    with webdriver.Chrome(options, Service(driver_path)) as browser:  # a driver path disables its download
        yield browser


def get_element_text(browser, selector="body"):
    """Return the text of all elements that match `selector`, joined by newlines.

    One script finds and reads them, because a live page may replace an element between two calls.
    """
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText ?? e.textContent)"
    return "\n".join(browser.execute_script(script, selector))


def has_drawn_all_charts(browser):
    """Return whether every chart on the current page has been drawn."""
    return browser.execute_script("return !document.querySelector('.chart:not(.drawn)')")


def wait_for_download(directory, pattern):
    """Wait for one non-empty file that matches `pattern` in `directory`, and return its path.

    Chromium leaves the file empty until the download completes.
    """
    (path,) = wait_until(lambda: [path for path in directory.glob(pattern) if path.stat().st_size])
    return path
