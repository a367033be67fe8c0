"""Headless Chromium, for the tests and the benchmark of the page that `presk explain` writes."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --window-size=1600,1000"
)


def is_installed() -> bool:
    return all(map(shutil.which, ("chromium", "chromedriver")))


def start() -> webdriver.Chrome:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in _FLAGS.split() + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def self_check(driver: webdriver.Chrome, page: Path) -> dict[str, Any]:
    """What the page says at `#bench`: `milliseconds` by interaction, and `differences`."""
    driver.get(page.absolute().as_uri() + "#bench")
    report = "return document.getElementById('bench').textContent"
    return json.loads(
        WebDriverWait(driver, 120, 0.2).until(lambda _: driver.execute_script(report))
    )
