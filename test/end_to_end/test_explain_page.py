"""The page of `presk explain`, in headless Chromium."""

import json

import browser
import pytest
from explained import HOSTILE, NAME, explained, line_of
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.reports.memory import Count

pytestmark = pytest.mark.skipif(not browser.is_installed(), reason="needs Chromium and its driver")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return explained(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def driver():
    with browser.start() as started:
        yield started


class Page:
    def __init__(self, driver, path):
        self.driver, self.path = driver, path

    def open(self, address=""):
        self.driver.get("about:blank")
        self.driver.get(f"{self.path.as_uri()}#{address}")

    def one(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((x) => x.textContent)"
        return self.driver.execute_script(script, selector)

    def line(self, text):
        return self.one(f'.line[data-id$=".psk:{line_of(text)}"]')

    def press(self, key):
        ActionChains(self.driver).send_keys(key).perform()


@pytest.fixture
def page(driver, folder):
    """Each test also shows that the console stayed silent, and that nothing was fetched."""
    driver.get("about:blank")
    driver.get_log("performance")
    yield Page(driver, path := folder / "out/explain.html")
    assert driver.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in driver.get_log("performance")]
    sent = (
        x["params"]["request"]["url"] for x in events if x["method"] == "Network.requestWillBeSent"
    )
    assert {url for url in sent if not url.startswith("data:")} == {path.as_uri()}


def test_a_line_leads_to_machine_code_and_back(page):
    page.open()
    assert page.texts("#title") == [f"{NAME}: forward"] and not page.texts("img, b")
    assert f"-- {HOSTILE}" in page.texts(".line code")
    (line := page.line("let scores")).click()
    assert all(cell.text for cell in line.find_elements(By.CSS_SELECTOR, ".error, .time"))
    assert page.texts("[data-stage=core] .element")[-1].startswith("scores = Σ[model] ")
    assert page.texts("#arrows path") and page.texts("#details math")
    page.one("[data-stage=machine] .element").click()
    assert "kernel." in page.one("#details .listing").text
    lit = " ".join(page.texts(".line.lit"))
    assert "let scores" in lit and "* table" in lit and "let σ_1" not in lit
    ActionChains(page.driver).key_down(Keys.SHIFT).click(page.line("let σ_1")).key_up(
        Keys.SHIFT
    ).perform()
    assert "RMSNorm" in page.texts(".fold span") and page.texts(".element.chosen")
    page.press(Keys.ESCAPE)
    assert not page.texts(".lit")

    cards = '[data-group="Block.apply"]'
    assert len(page.texts(cards)) > 3 and page.texts(f"{cards} .element")
    page.one(f"{cards} .fold").click()
    assert not page.texts(f"{cards} .element")


def test_a_lesson_steps_through_the_stages(page, folder):
    steps = json.loads((folder / "out/explain.json").read_text("utf-8"))["lessons"][-1]["steps"]
    page.open()
    Select(menu := page.one("#lesson")).select_by_index(len(Select(menu).options) - 1)
    for n, step in enumerate(steps):
        assert page.texts("#caption") == [f"{n + 1}/{len(steps)} {step['caption']}"]
        page.press(Keys.ARROW_RIGHT)
    assert {"source", "core", "fusion", "kernel"} <= {step["stage"] for step in steps}
    page.press(Keys.ARROW_LEFT)
    page.driver.refresh()
    assert page.texts("#caption")[0].endswith(steps[-2]["caption"])


def test_a_box_opens_and_selects_its_elements(page):
    page.open("tab=network&theme=dark&memory")
    assert "norm : RMSNorm{8}" not in page.texts(".node .title")
    page.one(".stack .toggle").click()
    page.driver.find_element(By.XPATH, "//*[text()='norm : RMSNorm{8}']").click()
    assert page.texts("#details math")
    page.one("[data-switch=plain]").click()
    assert "√" in page.texts("#details pre")[0]
    page.one("#details .facts button").click()
    assert set(page.texts("[data-stage=core] .fold span")) == {"RMSNorm"}


def test_a_slider_gives_the_compilers_count(page, folder):
    page.open("tab=memory&mdims=B:3")
    page.one("[type=range][data-dim=T]").send_keys(Keys.ARROW_RIGHT * 4)
    options = Options("forward", (("B", 3), ("T", 9)))
    count = Count(Compilation(folder / NAME, options), {}, 1)

    def figure(name):
        return int(page.one(f"[data-figure={name}]").get_attribute("data-bytes"))

    assert (figure("peak"), figure("needs")) == (count.peak, count.inputs + count.peak)
    before, own = figure("parameters"), [x for x in count.parameter_rows if "blocks" in x["name"]]
    Select(page.one("select[name=blocks]")).select_by_value("f64")
    assert figure("parameters") == before + sum(8 * x["count"] - x["bytes"] for x in own)
    assert page.driver.current_url.endswith("mdims=B:3,T:9&mtypes=blocks:f64")


def test_the_page_agrees_with_the_compiler_and_sets_every_formula(page):
    assert browser.self_check(page.driver, page.path)["differences"] == []


def test_an_error_that_is_infinite_is_shown_as_such(cli, driver, tmp_path):
    source = "fn f(x : ℝ[8, 8]) -> ℝ[8, 8] =\n  let y = x * real(1000)\n  y · y\n"
    (path := tmp_path / "p.psk").write_text(source, "utf-8")
    flags = ("--entry", "f", "--realize", "f16", "--format", "html", "-o", tmp_path)
    assert cli("explain", path, *flags).code == 0
    assert "The gap is infinite, because" in (tmp_path / "explain.md").read_text("utf-8")
    (page := Page(driver, tmp_path / "explain.html")).open()
    assert page.texts(".line .error")[1:3] == ["<1%", "inf"]
    assert "NaN" not in page.one("main").text and driver.get_log("browser") == []
