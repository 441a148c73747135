"""The page, in a real browser."""

import http.client
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from schedsvc_client import GPU, node, queue, report, task, workload

MARKUP = '<img src=x onerror="document.title=1">&amp; ?#/..'


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "schedsvc", *arguments, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


@pytest.fixture
def url(server):
    with serving("dashboard", "--server", server.address, "--timeout", "2") as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = (
        "headless disable-gpu no-first-run disable-background-networking disable-component-update"
    )
    for flag in flags.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def shows(browser, text):
    script = "return document.body.innerText.includes(arguments[0])"
    return WebDriverWait(browser, 60, 0.1).until(lambda _: browser.execute_script(script, text))


def follow(browser, name):
    script = "[...document.links].find(a => a.textContent == arguments[0]).click()"
    browser.execute_script(script, name)


def test_the_page_follows_a_fleet_from_empty_to_lost_with_markup_as_text(
    server, client, browser, url
):
    browser.get(url)
    assert shows(browser, "No node is registered yet")
    client.register_nodes(node(f"n{MARKUP}", cpu=8, gpus=2, labels={"rack": f"r{MARKUP}"}))
    client.put_queues(queue(f"q{MARKUP}", quota={GPU: 2}))
    terms = {"queue": f"q{MARKUP}", "user": MARKUP}
    [victim] = client.schedule(workload(f"old{MARKUP}", task("a", gpus=2), **terms)).placements
    client.enqueue(workload("urgent", task("b", gpus=2), priority=9, **terms))
    server.settle()
    client.report_allocations(report(victim, "exited"))
    client.enqueue(workload(f"w{MARKUP}", task("c", gpus=1), **terms))
    assert shows(browser, f"insufficient {GPU}")  # With no reload.
    assert shows(browser, f"r{MARKUP}")
    assert len(browser.find_elements(By.CSS_SELECTOR, ".tiles .level-4")) == 2
    for name, text in [(f"w{MARKUP}", "Place in line"), (f"q{MARKUP}", "Users, in the last")]:
        follow(browser, name)
        assert shows(browser, text)
        assert not browser.find_elements(By.CSS_SELECTOR, "main img")
    for name, text in [(f"old{MARKUP}", "preempted for urgent"), (f"n{MARKUP}", "100% taken")]:
        (box := browser.find_element(By.NAME, "q")).clear()
        box.send_keys(name + "\n")
        assert shows(browser, f"Search {name}")
        follow(browser, name)
        assert shows(browser, text)
    server.stop()
    assert shows(browser, "The server does not answer")


def test_the_demo_is_busy_and_fits_a_phone(browser):
    with serving("demo", "--dashboard") as address:
        browser.set_window_size(390, 800)
        browser.get(address)
        assert shows(browser, " waiting")
        assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
    assert shows(browser, "out of date")


def test_only_reads_for_a_known_host_are_answered(url):
    def status(method, path, **headers):
        connection = http.client.HTTPConnection(urlsplit(url).netloc)
        connection.request(method, path, headers=headers)
        return connection.getresponse().status

    assert status("GET", "/") == 200
    assert status("GET", "/", Host="rebound.example") == 400
    assert status("POST", "/") == 405
    assert {status("GET", f"/{kind}?name=x%00") for kind in ("workload", "node", "queue")} == {404}


def test_it_listens_beyond_loopback_only_if_told_to(cli):
    assert "--insecure" in cli("dashboard", "--listen", "0.0.0.0:0").error()
