// The data, and the small parts that the page is built of. Users' names become only text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
// Scores are in hundredths. `clock` and `endClock` are seconds since 1970 by a clock on the wall.
const unpack = (
  [source, kind, start, end, clock, endClock, score, further, frame, width, height, boxes, picture, clip, zone, period, stays],
) => ({ source, kind, start, end, clock, endClock, score, further, frame, width, height, boxes, picture, clip, zone, period, stays });
const events = data.events.map(unpack), arrivals = data.arrivals?.map(unpack);
const crossings = data.crossings.map(
  ([source, kind, score, period, line, direction, count]) => ({ source, kind, score, period, line, direction, count }));
const DAY = 86400;

function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else node.setAttribute(key, value);
  }
  node.append(...children.filter(Boolean));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (kind, text) => html("span", { class: kind }, text);
// Golden-angle steps keep the commonest classes apart.
const colour = (kind) => `--colour: oklch(0.7 0.17 ${(kind * 137.5 + 250) % 360})`;
const grouped = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const scoreText = (hundredths) => (hundredths / 100).toFixed(2);

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) (groups.get(key(item)) ?? groups.set(key(item), []).get(key(item))).push(item);
  return groups;
}

function duration(seconds, decimals = 0) {
  const time = Math.max(0, seconds).toFixed(decimals), minutes = Math.floor(time / 60);
  const rest = (time % 60).toFixed(decimals).padStart(decimals ? 3 + decimals : 2, "0");
  const start = minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${String(minutes % 60).padStart(2, "0")}`;
  return `${start}:${rest}`;
}

const dateText = (clock) => new Date(clock * 1000).toISOString().slice(0, 10);
const dayText = (clock) => new Date(clock * 1000).toUTCString().slice(5, 11);
const timeText = (clock) => new Date(clock * 1000).toISOString().slice(11, 19);
const clockText = (clock) => `${dateText(clock)} ${timeText(clock)}`;

// Only the first items of a long list are built. A button builds more.
function showInSteps(id, items, build, step) {
  const list = byId(id), more = byId(`more-${id}`);
  more.onclick = () => {
    list.append(...items.slice(list.children.length, list.children.length + step).map((x) => build(x)));
    const left = items.length - list.children.length;
    more.hidden = !left;
    more.textContent = `Show more (${grouped(left)} left)`;
  };
  list.replaceChildren();
  more.onclick();
}
