"""Takes docs/report.png, the top of a page from `report`. It needs Playwright and Chromium.

python benchmarks/report_picture.py report.html docs/report.png
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 1200})
        page.goto(Path(sys.argv[1]).absolute().as_uri())
        chart = page.locator(".chart").first.bounding_box()
        page.screenshot(
            path=sys.argv[2], clip={"x": 0, "y": 0, "width": 1100, "height": chart["y"] + chart["height"] + 16}
        )
