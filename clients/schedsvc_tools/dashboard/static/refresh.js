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
      if (main) document.querySelector("main").replaceWith(main);
    } catch {
      stale.hidden = false;
    }
  }
  setTimeout(refresh, Math.max(3000, 4 * (performance.now() - started)));
}
setTimeout(refresh, 3000);
