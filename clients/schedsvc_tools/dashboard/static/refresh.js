// Replaces the page's content, and keeps the scroll position and the search box as they are.
// It rests four times as long as a load took, so that a large fleet's server is not kept busy.
async function refresh() {
  const started = performance.now();
  if (!document.hidden && getSelection().isCollapsed) {
    const stale = document.getElementById("stale");
    try {
      const html = await (await fetch(location.href)).text();
      const main = new DOMParser().parseFromString(html, "text/html").querySelector("main");
      stale.hidden = Boolean(main);
      if (main) replaceMain(main);
    } catch {
      stale.hidden = false;
    }
  }
  setTimeout(refresh, Math.max(3000, 4 * (performance.now() - started)));
}

// Whoever moves through the page with the keyboard keeps their place.
function replaceMain(main) {
  const focused = document.activeElement.closest("main a")?.getAttribute("href");
  document.querySelector("main").replaceWith(main);
  const twin = [...main.querySelectorAll("a")].find((a) => a.getAttribute("href") === focused);
  twin?.focus({ preventScroll: true });
}

setTimeout(refresh, 3000);
