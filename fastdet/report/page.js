// The filters, which live in the address so that Back and a reload keep them, and what they show.
const CARDS = 60, PHOTOS = 300, TIMELINES = 8;
const photosOf = (rows) => rows.map(([name, clock]) => ({ name, clock }));
const VIEWS = [
  { key: "arrivals", noun: "arrival", title: "Arrivals", items: arrivals },
  { key: "events", noun: "event", title: "Events", items: events },
  { key: "empty", noun: "empty photo", title: "Empty photos", items: photosOf(data.empty), isOfPhotos: true },
  { key: "others", noun: "other photo", title: "Photos of other things", items: photosOf(data.others), isOfPhotos: true },
].filter((x) => (x.isOfPhotos ? x.items.length : x.items));
const byClock = (a, b) => (a.clock === null) - (b.clock === null) || a.clock - b.clock;
const ORDERS = {
  time: (list) => list.sort(byClock),
  latest: (list) => list.sort(byClock).reverse(),
  score: (list) => list.sort((a, b) => b.score - a.score),
  length: (list) => list.sort((a, b) => b.end - b.start - (a.end - a.start)),
};
const LOWEST = Math.round(byId("score").min * 100);
const NO_FILTERS = { score: LOWEST, source: "", classes: [], period: null };
// A Mac stores "é" in a file's name as two characters, and a keyboard gives one.
const searchable = (text) => text.normalize("NFC").toLowerCase();
const sourceNames = data.sources.map(({ name }) => searchable(name));
const view = () => VIEWS.find((x) => x.key === filters.view) ?? VIEWS[0];
let filters;

function readFilters() {
  const given = new URLSearchParams(location.hash.slice(1));
  const period = data.periods.findIndex(([start]) => String(start) === given.get("period"));
  filters = {
    view: given.get("view"),
    order: Object.hasOwn(ORDERS, given.get("order")) ? given.get("order") : "time",
    score: Math.min(Math.max(Math.round(given.get("score") * 100) || 0, LOWEST), 100),
    source: given.get("source") ?? "",
    classes: given.getAll("class").filter((name) => data.classes.includes(name)),
    period: period < 0 ? null : period,
  };
}

function change(changes) {
  const { view, order, score, source, classes, period } = Object.assign(filters, changes);
  const pairs = [
    ["view", view], ["order", order !== "time" && order], ["score", score > LOWEST && scoreText(score)], ["source", source],
    ["period", period !== null && String(data.periods[period][0])], ...classes.map((name) => ["class", name]),
  ];
  refresh();
  history.replaceState(null, "", `#${new URLSearchParams(pairs.filter(([, value]) => value))}`);
}

const toggleClass = (name) =>
  change({ classes: filters.classes.includes(name) ? filters.classes.filter((x) => x !== name) : [...filters.classes, name] });

function showFilters() {
  const { score, source, order, classes, period } = filters;
  const chip = (text, style, onclick) => html("button", { class: "plain chip", style, onclick, "aria-label": `Remove the filter ${text}` }, text);
  byId("score").value = byId("least").textContent = scoreText(score);
  if (byId("source").value !== source) byId("source").value = source;
  byId("order").value = order;
  byId("chosen").replaceChildren(
    ...classes.map((name) => chip(name, colour(data.classes.indexOf(name)), () => toggleClass(name))),
    ...(period === null ? [] : [chip(periodText(period), "", () => change({ period: null }))]));
  byId("clear").hidden = score === LOWEST && !source && !classes.length && period === null;
}

function noteOn({ items, isOfPhotos }) {
  if (isOfPhotos) return "Of the filters, only the source applies to this list.";
  if (items !== events) return "";
  return [
    filters.score > LOWEST && events.some((x) => x.start !== null) && "Starts, ends and lengths do not follow the score filter. For that, make a report with --conf.",
    filters.period !== null && "The chosen period does not apply to events.",
  ].filter(Boolean).join(" ");
}

function refresh() {
  const focused = document.activeElement?.id, text = searchable(filters.source.trim()), current = view();
  const fits = sourceNames.map((name) => name.includes(text));
  const kinds = new Set(filters.classes.map((name) => data.classes.indexOf(name)));
  const passes = (x) => x.score >= filters.score && fits[x.source];
  const hasClass = (x) => !kinds.size || kinds.has(x.kind);
  const inPeriod = (x) => filters.period === null || x.period === undefined || x.period === filters.period;
  const left = (items) => items.filter((x) => passes(x) && hasClass(x) && inPeriod(x));
  const lists = new Map(VIEWS.map((x) => [x, x.isOfPhotos ? x.items.filter(({ name }) => searchable(name).includes(text)) : left(x.items)]));
  const shown = lists.get(current);

  showFilters();
  byId("views").replaceChildren(...VIEWS.map((x) =>
    html("button", { id: `view-${x.key}`, class: "tile", "aria-pressed": x === current, onclick: () => change({ view: x.key }) },
      html("b", {}, grouped(lists.get(x).length)), x.noun + (lists.get(x).length === 1 ? "" : "s"))));
  byId("lines").replaceChildren(...lineTotals(left(crossings)));
  const forChart = (items) => items.filter((x) => passes(x) && hasClass(x));
  byId("charts").replaceChildren(...(data.periods.length ? [
    arrivals && chart("arrival", forChart(arrivals), (x) => data.classes[x.kind] + (x.zone ? `, ${zoneText(x.zone)}` : "")),
    data.lines.length && chart("crossing", forChart(crossings), (x) => `Line ${x.line}: ${data.classes[x.kind]} ${x.direction}`),
  ].filter(Boolean) : []));
  byId("totals").hidden = Boolean(current.isOfPhotos);
  if (!current.isOfPhotos) byId("classes").replaceChildren(...classTotals(current.items.filter((x) => passes(x) && inPeriod(x))));

  const cameraOf = (source) => data.sources[source].camera ?? source;
  const videos = current.isOfPhotos ? [] : [...data.sources.keys()].filter((x) => data.sources[x].watched && fits[x]);
  const byCamera = groupBy(videos.length ? shown : [], (x) => cameraOf(x.source));
  const timelines = [...groupBy(videos, cameraOf)].map(([camera, sources]) => [sources, byCamera.get(camera) ?? []]);
  byId("times").hidden = !timelines.length;
  showInSteps("timelines", timelines.sort((a, b) => !a[1].length - !b[1].length), timeline, TIMELINES);

  byId("listed").textContent = current.title;
  byId("shown").textContent = `${grouped(shown.length)} of ${grouped(current.items.length)}`;
  byId("note").textContent = noteOn(current);
  byId("events").className = current.isOfPhotos ? "names" : "";
  ORDERS[filters.order](shown);
  const photo = ({ name, clock }) => html("div", { class: "row photo" }, span("source", name), span("quiet", clock === null ? "" : clockText(clock)));
  showInSteps("events", shown, current.isOfPhotos ? photo : (x) => card(x, shown), current.isOfPhotos ? PHOTOS : CARDS);
  if (focused && document.activeElement?.id !== focused) byId(focused)?.focus({ preventScroll: true });
}

byId("score").oninput = ({ target }) => change({ score: Math.round(target.value * 100) });
byId("source").oninput = ({ target }) => change({ source: target.value });
byId("order").oninput = ({ target }) => change({ order: target.value });
byId("clear").onclick = () => {
  change(NO_FILTERS);
  byId("score").focus();
};
byId("skip").onclick = () => byId("main").focus();
byId("to-problems")?.addEventListener("click", (event) => {
  event.preventDefault(); // The address holds the filters.
  byId("problems").focus();
});
addEventListener("popstate", () => byId("closer").close());
addEventListener("hashchange", () => {
  readFilters();
  refresh();
});
readFilters();
refresh();
